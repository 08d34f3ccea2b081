_target_: qat.tasks.text.TextData
source: ??? # a text file, a table (CSV, TSV, JSON, Parquet), or a name that `datasets` loads
val: null # a file; null takes the source's own split, or else holds text out
test: null
subset: null # the data set's configuration
column: text # rows without it may hold conversations, under `messages`
tokenizer: ${model.name}
sequence_length: 256
batch_size: 8
held_out: 0.05 # the share of the training text that stands in for each missing split
max_tokens: null # per split
