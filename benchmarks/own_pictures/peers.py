"""What people do without ringdance. Each prints its scores on the test split as a line of JSON.

python -m benchmarks.own_pictures.peers script|fastai TABLE SIZE

Both compute in bf16 where the CPU has it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from benchmarks.measure import has_bf16
from benchmarks.own_pictures.tables import read_table

Rows = list[dict[str, str]]


def _best_precision() -> torch.autocast:
    # The cache would hold the weights of fastai's first step to the end.
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(), cache_enabled=False)


def script(home: Path, train: Rows, test: Rows, size: int) -> Any:
    """Weighted logistic regression on DINOv2's class token and mean patch, fitted only once."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from torchvision import transforms
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    prepare = transforms.Compose(
        [
            transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )

    @torch.inference_mode()
    def features(rows: Rows) -> Any:
        parts = []
        for start in range(0, len(rows), 32):
            images = (Image.open(home / row["image"]) for row in rows[start : start + 32])
            batch = torch.stack([prepare(image.convert("RGB")) for image in images])
            with _best_precision():
                tokens = model(batch).last_hidden_state.float()
            parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        return torch.cat(parts).numpy()

    regression = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000)
    fitted = make_pipeline(StandardScaler(), regression)
    fitted.fit(features(train), [row["label"] for row in train])
    return fitted.predict(features(test))


def fastai(home: Path, train: Rows, test: Rows, size: int) -> Any:
    """`fine_tune(5)` with timm's ResNet-18, as in fastai's quick start."""
    from fastai.vision.all import ImageDataLoaders, Resize, set_seed, vision_learner

    set_seed(0)
    loaders = ImageDataLoaders.from_lists(
        home,
        [home / row["image"] for row in train],
        [row["label"] for row in train],
        valid_pct=0.1,
        item_tfms=Resize(size, method="squish"),
    )
    learner = vision_learner(loaders, "resnet18.a1_in1k")
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), _best_precision():
        learner.fine_tune(5)
        shares, _ = learner.get_preds(dl=loaders.test_dl([home / row["image"] for row in test]))
    return np.array(list(loaders.vocab))[shares.argmax(1).numpy()]


def main() -> None:
    peer, table, size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    rows = read_table(table)
    train, test = ([row for row in rows if row["split"] == name] for name in ("train", "test"))
    answers = {"script": script, "fastai": fastai}[peer](table.parent, train, test, size)
    labels = [row["label"] for row in test]
    scores = {"top1": accuracy_score, "balanced_accuracy": balanced_accuracy_score}
    print(json.dumps({name: 100 * score(labels, answers) for name, score in scores.items()}))


if __name__ == "__main__":
    main()
