"""Small instances of common architectures, each with a function that makes inputs of a given batch size and length."""

import torch
import torch.nn.functional as F
from torch import nn


def images(batch=4, length=32):
    return {"x": torch.randn(batch, 3, length, length)}


def tokens(batch=4, length=32):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -5:] = 0
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask}


def sequences(batch=4, length=32):
    padding = torch.zeros(batch, length, dtype=torch.bool)
    padding[0, -5:] = True
    return {"src": torch.randn(batch, length, 32), "src_key_padding_mask": padding}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(48, 7)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(input_ids), lengths, True, enforce_sorted=False)
        return self.tags(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0])


def conv_block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = conv_block(3, 8), conv_block(8, 16), conv_block(16, 16)
        self.up2, self.grow, self.up1 = conv_block(32, 16), nn.ConvTranspose2d(16, 8, 2, 2), conv_block(16, 8)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        a = self.down1(x)
        b = self.down2(F.max_pool2d(a, 2))
        c = F.interpolate(self.middle(F.max_pool2d(b, 2)), scale_factor=2, mode="bilinear")
        return self.head(self.up1(torch.cat([self.grow(self.up2(torch.cat([c, b], 1))), a], 1)))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large, self.relu, self.head = nn.Linear(3, 8), nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4)

    def forward(self, x):
        x = x.flatten(2).transpose(1, 2)
        if x[0, 0, 0] > 0:  # noqa: SIM108
            y = self.relu(self.small(x)) * 0.1
        else:
            y = self.relu(self.large(x)) * 10
        return self.head(y)


def vision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10, **options)


def vit():
    from timm.models.vision_transformer import VisionTransformer

    options = {"embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 10, "dynamic_img_size": True}
    return VisionTransformer(img_size=32, patch_size=8, **options)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2, enable_nested_tensor=False)


def bert(**options):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    return BertForMaskedLM(BertConfig(vocab_size=100, **sizes, **options))


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=100, **sizes, **options))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, num_key_value_heads=2, **sizes, **options))


ZOO = {
    "resnet18": (lambda: vision("resnet18"), images),
    "mobilenet_v2": (lambda: vision("mobilenet_v2", width_mult=0.5), images),
    "mobilenet_v3": (lambda: vision("mobilenet_v3_small"), images),
    "efficientnet_b0": (lambda: vision("efficientnet_b0"), images),
    "vit": (vit, images),
    "encoder": (encoder, sequences),
    "tagger": (Tagger, tokens),
    "unet": (UNet, images),
    "bert": (bert, tokens),
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "branching": (Branching, images),
}


def build(name):
    """The model in eval mode, with the statistics of real activations in its BatchNorm layers."""
    make, inputs = ZOO[name]
    model = make()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        # Trained gains are below one; at one, a random deep net amplifies any noise layer by layer.
        nn.init.uniform_(norm.weight, 0.3, 0.9)
        nn.init.normal_(norm.bias, 0.3, 0.2)
    if norms:
        with torch.no_grad():
            model(**inputs(32))
    for norm in norms:
        norm.momentum = 0.1
    return model.eval(), inputs


def output(result):
    return getattr(result, "logits", result)


def sqnr(reference, other):
    reference, other = reference.detach().double(), other.detach().double()
    return float(10 * torch.log10(reference.square().sum() / (reference - other).square().sum()))
