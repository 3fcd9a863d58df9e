"""Fine-tune a pretrained MiniLM with the Hugging Face Trainer: with_trainer.py EPOCHS.

The task is to tell prose from other lines in Python's own manual.
"""

import sys
from pydoc_data.topics import topics

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
lines = [line for text in topics.values() for line in text.splitlines() if len(line) > 30][::8]
rows = [{**tokenizer(line.strip()), "labels": int(line.startswith(" "))} for line in lines[:80]]
settings = TrainingArguments(
    "tuned",
    num_train_epochs=float(sys.argv[1]),
    per_device_train_batch_size=16,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    save_only_model=True,
    dataloader_pin_memory=False,
)
model = AutoModelForSequenceClassification.from_pretrained(MODEL)
Trainer(
    model, settings, train_dataset=rows[:64], eval_dataset=rows[64:], processing_class=tokenizer
).train()
