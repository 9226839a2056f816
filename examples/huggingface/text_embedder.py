"""Fine-tunes MiniLM on two data sets, each with one of sentence-transformers' own losses.

    pip install '.[sentence-transformers,train]'
    python examples/huggingface/text_embedder.py
    torchrun --nproc-per-node 2 examples/huggingface/text_embedder.py

Only the trainer's import differs from a plain sentence-transformers script. With it each loss sees
the whole accumulation window of all ranks. The data is WordNet's (apt install wordnet-base).
Every field of the training arguments is an option too, as in --gradient_accumulation_steps 64.
"""

import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation, losses
from transformers import HfArgumentParser

from mpcl.integrations.sentence_transformers import SentenceTransformerTrainer
from mpcl.train.data.wordnet import write_wordnet

parser = HfArgumentParser(SentenceTransformerTrainingArguments, description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--records", type=int, default=4000, help="a fifth of them are held out")
parser.set_defaults(
    output_dir="runs/text-embedder",
    per_device_train_batch_size=32,
    gradient_accumulation_steps=2,  # each loss sees 2 × 32 rows from every rank
    num_train_epochs=1,
    logging_steps=5,
    use_cpu=not torch.cuda.is_available(),
)
args, options = parser.parse_args_into_dataclasses()

# A record has a definition, the words that it defines, and words for other things of its kind.
with tempfile.TemporaryDirectory() as folder:
    write_wordnet(folder, options.records)
    records, held_out = (
        [json.loads(line) for line in Path(folder, f"{split}.jsonl").read_text().splitlines()]
        for split in ("train", "eval")
    )
triplets = [
    {"anchor": x["query"], "positive": x["pos"][0], "negative": x["neg"][0]} for x in records
]
scored = [
    {"definition": x["query"], "words": words, "score": score}
    for x in records[::4]
    for words, score in ((x["pos"][0], 1.0), (x["neg"][1], 0.0))
]
evaluator = evaluation.InformationRetrievalEvaluator(
    queries={str(n): x["query"] for n, x in enumerate(held_out)},
    corpus={str(n): x["pos"][0] for n, x in enumerate(held_out)},
    relevant_docs={str(n): {str(n)} for n in range(len(held_out))},
)

model = SentenceTransformer(options.model, device=str(args.device))
trainer = SentenceTransformerTrainer(
    model,
    args,
    train_dataset={"triplets": Dataset.from_list(triplets), "scored": Dataset.from_list(scored)},
    loss={
        "triplets": losses.MultipleNegativesRankingLoss(model),
        "scored": losses.CoSENTLoss(model),
    },
)
before = evaluator(model)[evaluator.primary_metric]
trainer.train()
after = evaluator(model)[evaluator.primary_metric]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Held-out NDCG@10 of a definition's words: {before:.3f} before, {after:.3f} after.")
