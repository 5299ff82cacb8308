"""Runs whose classifier is fitted on frozen features: in place of training, or before it."""

import time

import torch

from ringdance.data.batches import Batches, MicroBatch
from ringdance.data.splits import TEST, TRAINING, VALIDATION, host_labels, named_splits, targets_of
from ringdance.features.backbone import Backbone
from ringdance.features.extraction import Extractor, Features
from ringdance.features.regression import Examples, Linear, losses
from ringdance.features.selection import choose_classifier
from ringdance.runtime.failures import fail_together, from_first_rank
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.job import Job
from ringdance.training.loss import best_five, score_sums
from ringdance.training.output import NoOutput
from ringdance.training.plan import RunPlan
from ringdance.training.step import StepOutcome, TrainStep
from ringdance.training.trainer import ScoringPass, Trainer
from ringdance.utils import RunError

_SCORED_AT_ONCE = 1024


def make_trainer(
    job: Job, plan: RunPlan, batches: Batches, step: TrainStep, output: NoOutput
) -> Trainer:
    """Make the trainer that the run's --probe asks for."""
    kinds = {"off": Trainer, "only": ProbeOnly, "first": ProbeFirst}
    kind = kinds[plan.settings.probe] if plan.will_train else Trainer
    return kind(job, plan, batches, step, output)


class Probing(Trainer):
    """A trainer that can fit the classifier on features, and score it on them."""

    def __init__(
        self, job: Job, plan: RunPlan, batches: Batches, step: TrainStep, output: NoOutput
    ) -> None:
        super().__init__(job, plan, batches, step, output)
        settings = plan.settings
        with fail_together(self.group):
            image = batches.first_inputs(1)
            self.backbone = Backbone(step.model, settings.arch, settings.precision, image)
        description = {
            "arch": settings.arch,
            "precision": settings.precision,
            "preprocessing": plan.preprocessing.describe(),
            "loader": job.options.loader,
            # The trainer resizes images in memory in one way or another, by their augmentation.
            "has_loader": batches.loader is not None,
        }
        self.extractor = Extractor(self.backbone, description, batches, self.group, self.stop)

    def examples(self, name: str, features: Features) -> Examples:
        """Pair a split's `features` with their labels, on the device."""
        data, device = self.batches.data, self.step.device
        labels = host_labels(named_splits(data)[name])[features.samples]
        targets = torch.from_numpy(targets_of(data, labels)).to(device)
        balanced = self.settings.class_balance != "none"
        return Examples.of(features.values.to(device), targets, balanced)

    def fit_classifier(self) -> Examples | None:
        """Fit the classifier, and return the training examples. None means that the run stops."""
        train = self.extractor.of(TRAINING)
        val = train and self.extractor.of(VALIDATION)
        if not (train and val):
            return None
        self.check_broken_images()
        examples = self.examples(TRAINING, train)
        with HEARTBEAT.doing("fitting the classifier", patient=True):
            fitted = from_first_rank(self.group, lambda: self._chosen(examples, val))
        self.backbone.set_classifier(*fitted)
        return examples

    def _chosen(self, train: Examples, val: Features) -> Linear:
        if not (train.features.isfinite().all() and val.values.isfinite().all()):
            raise RunError(
                "The backbone's features are not all finite.\n"
                "Check the weights, or give --precision fp32."
            )
        has_bias = self.backbone.classifier.bias is not None
        held_out = self.examples(VALIDATION, val)
        choice = choose_classifier(train, held_out, self.settings.num_classes, has_bias)
        self.output.say(
            f"probe     logistic regression on {self.backbone.width:,} features, with the penalty "
            f"{choice.penalty:.2g}, which has the lowest loss on validation"
        )
        return Linear(choice.classifier.weight.cpu(), choice.classifier.bias.cpu())

    def pass_over_features(self, name: str) -> ScoringPass:
        """As `pass_over`, with the classifier alone. Rank 0 scores all images."""
        features = self.extractor.of(name)
        if features is None:
            return super().pass_over(name)  # The stop cuts that short too.
        parts = self.examples(name, features).chunks(_SCORED_AT_ONCE)
        batches = (MicroBatch(part.features, part.targets) for part in parts)
        return ScoringPass(batches, lambda: features.samples, self.backbone.logits)


class ProbeOnly(Probing):
    """Its one epoch has one step, which is the fit on all training images."""

    def train_epoch(self) -> bool:
        if self.progress.epoch_is_trained:
            return True
        began = time.perf_counter()
        examples = self.fit_classifier()
        if examples is None:
            return False
        self.progress = self.progress.after_step()
        self.publish()
        self.log.restart_clock(began)
        self.log.step(self.progress, 0.0, StepOutcome(self._training_sums(examples), False))
        # Now, since a callback that ends the run after validation still wants its test scores.
        return self.extractor.of(TEST) is not None

    @torch.no_grad()
    def _training_sums(self, examples: Examples) -> torch.Tensor:
        sums = torch.zeros(4, dtype=torch.float64, device=self.step.device)
        for features, targets, _ in examples.chunks(_SCORED_AT_ONCE):
            logits = self.backbone.logits(features)
            each = losses(logits, targets).reshape(len(logits), -1).mean(1)
            sums += score_sums(each, targets, logits.argmax(1), best_five(logits))
        return sums

    def pass_over(self, name: str) -> ScoringPass:
        return self.pass_over_features(name)


class ProbeFirst(Probing):
    """The fitted model is validated as epoch 0, so it stays best.pt unless training beats it."""

    def train_epoch(self) -> bool:
        if self.progress.val is None:
            self._probe()
            return False  # The loop saves the run, and then begins the first epoch.
        return super().train_epoch()

    def _probe(self) -> None:
        if self.fit_classifier() is None:
            return
        val = self.score(self.pass_over_features(VALIDATION))
        self.progress = self.progress.before_training(val, self.criterion)
        self.publish()
        self.log.log_start(self.progress)
