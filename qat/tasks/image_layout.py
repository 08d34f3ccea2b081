"""Which images a folder holds, the split and class of each, and what it holds besides."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from qat.errors import ConfigError
from qat.tasks.messages import listed

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_ENDINGS = f"Images end in {', '.join(sorted(_SUFFIXES))}; convert any others."
_PLAIN_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = {**_PLAIN_NAMES, **dict.fromkeys(("dev", "eval", "evaluation"), "val"), "holdout": "test"}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:set|data|dataset|images)?(?![a-z])")

Classes = dict[str, list[Path]]


class Layout:
    """`folders` and `images` hold each split that has labelled images. `remarks` lists what the user should know.

    Unless `labelled`, all images are one class of the training split.
    """

    def __init__(self, root: Path, labelled: bool = True) -> None:
        self._skipped: dict[str, list[Path]] = defaultdict(list)
        self._held: dict[Path, list[Path]] = defaultdict(list)  # the images directly in each folder
        self._subfolders: dict[Path, list[Path]] = defaultdict(list)
        self._scan(root)
        self._below = functools.cache(lambda folder: list(self._images_below(folder)))
        self.remarks: list[str] = []
        self.folders = self._splits(self._unwrapped(root)) if labelled else {"train": root}
        self.images = {
            split: self._classes(folder) if labelled else {"": sorted(self._below(folder))}
            for split, folder in self.folders.items()
        }
        self.remarks += self._left_out(root)
        if labelled and len(classes := self.images["train"]) < 2:
            found = f"only {next(iter(classes))!r}. If that holds the classes, name it instead" if classes else "none"
            problem = f"needs a subfolder of images for each of at least two classes, but has {found}"
            other = " A trained model needs no classes: data=unlabelled." if self._below(root) else ""
            raise ConfigError("\n".join([f"data.root: {self.folders['train']} {problem}.{other}", *self.remarks]))

    def _scan(self, root: Path) -> None:
        def unopened(error: OSError) -> None:
            self._skipped["folders that cannot be opened"].append(Path(error.filename))

        for name, children, files in os.walk(root, onerror=unopened, followlinks=True):
            parent = Path(name)
            above = [folder.resolve() for folder in (parent, *parent.parents) if folder.is_relative_to(root)]
            for child in _visible(parent, children):
                is_loop = any(folder.is_relative_to(child.resolve()) for folder in above)
                (self._skipped["links to a folder above them"] if is_loop else self._subfolders[parent]).append(child)
            children[:] = [child.name for child in self._subfolders[parent]]
            for path in _visible(parent, files):
                if (suffix := path.suffix.lower()) in _SUFFIXES:
                    self._held[parent].append(path)
                elif not path.exists():
                    self._skipped["broken links"].append(path)
                else:
                    self._skipped[f"{suffix} files" if suffix else "files without an extension"].append(path)

    def _images_below(self, top: Path) -> Iterator[Path]:
        """A folder counts once, however many links lead to it: its images would land in several splits."""
        seen, waiting = set(), [top]
        while waiting:
            folder = waiting.pop()
            if (real := folder.resolve()) not in seen:
                seen.add(real)
                yield from self._held[folder]
                waiting += self._subfolders[folder][::-1]

    def _filled(self, folder: Path) -> dict[str, Path]:
        return {child.name: child for child in self._subfolders[folder] if self._below(child)}

    def _unwrapped(self, folder: Path) -> Path:
        """Unpacking an archive often gives `name/name/`."""
        return self._unwrapped(folder / folder.name) if list(self._filled(folder)) == [folder.name] else folder

    def _splits(self, root: Path) -> dict[str, Path]:
        filled = self._filled(root)
        named = {
            folder: _WORDS[word[1]]
            for folder in self._subfolders[root]
            if (word := _SPLIT_WORD.search(folder.name.lower())) and (folder.name in filled or _is_plain(folder))
        }
        plain = {split for folder, split in named.items() if _is_plain(folder)}
        # One such name among others is a class: a train, a test tube.
        if not (
            ("train" in plain and len(plain) > 1)
            or (len(set(named.values())) > 1 and 2 * len(named) >= len(filled))
            or [named.get(folder) for folder in filled.values()] == ["train"]
        ):
            self._doubt_classes(root, named)
            return {"train": root}
        # Where two folders name one split, the plainer name comes last, and wins.
        ranked = [(named[folder], folder) for folder in sorted(named, key=_is_plain)]
        if (train := dict(ranked).get("train")) is None:
            raise ConfigError(f"data.root: {root} has the splits {', '.join(filled)}, but none named train.")
        folders = {"train": self._unwrapped(train)}
        for split, folder in ranked:
            classes = self._filled(inner := self._unwrapped(folder)).keys()
            if split != "train" and (classes if _is_plain(folder) else classes & self._filled(folders["train"]).keys()):
                folders[split] = inner
        return folders

    def _doubt_classes(self, root: Path, named: dict[Path, str]) -> None:
        """`cat/2019, cat/2020, dog/2019, dog/2020` has the same shape as two splits with names that are not known."""
        inside = {folder: tuple(self._filled(folder)) for folder in self._subfolders[root] if not self._held[folder]}
        alike = Counter(inside.values())
        if doubted := [f for f, names in inside.items() if len(names) > 1 and (alike[names] > 1 or f in named)]:
            self.remarks.append(
                f"{doubted[0]} is taken for one class, with its subfolders {listed(inside[doubted[0]])}. If those are "
                "the classes, name the folders that hold them train, val and test."
            )

    def _classes(self, folder: Path) -> Classes:
        return {name: sorted(self._below(child)) for name, child in self._filled(folder).items()}

    def _left_out(self, root: Path) -> list[str]:
        used = {path for classes in self.images.values() for paths in classes.values() for path in paths}
        unused = [path for paths in self._held.values() for path in paths if path not in used]
        empty = [child for top in self.folders.values() for child in self._subfolders[top] if not self._below(child)]
        skipped = {
            "images that are in no class of a split, or in it twice": unused,
            "folders without an image, which are no class": empty,
            **self._skipped,
        }
        lines = [
            f"  {what}: {len(paths):,} ({listed([str(path.relative_to(root)) for path in paths], 3)})"
            for what, paths in skipped.items()
            if paths
        ]
        endings = [_ENDINGS] if any("files" in what for what in self._skipped) else []
        return ["\n".join([f"Skipped in {root}:", *lines, *endings])] if lines else []


def _is_plain(folder: Path) -> bool:
    return folder.name.lower() in _PLAIN_NAMES


def _visible(parent: Path, names: list[str]) -> list[Path]:
    """Without hidden files, and what macOS, Windows and Synology disks leave behind. Some is named like an image."""
    clutter = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
    return [parent / name for name in sorted(names) if not name.startswith(".") and name not in clutter]
