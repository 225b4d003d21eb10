# feedline fit --config language_model --data.train input.txt
# To fine-tune, add: --model.name distilbert/distilgpt2 --data.tokenizer distilbert/distilgpt2
seed_everything: 0
model:
  class_path: feedline.examples.language_model.LanguageModel
data:
  class_path: feedline.datamodules.TextDataModule
  init_args:
    tokenizer: bytes
    length: 256
    val_fraction: 0.05
    batch_size: 16
trainer:
  max_steps: 600
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: language_model
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 200}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 600}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 100}
