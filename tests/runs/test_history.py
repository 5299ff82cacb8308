"""What TensorBoard's own HParams backend makes of runs."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups, metadata

from tests.support.runs import summary


def hparams_table(logdir):
    multiplexer = EventMultiplexer().AddRunsFromDirectory(logdir)
    multiplexer.Reload()
    provider = MultiplexerDataProvider(multiplexer, logdir)
    context = backend_context.Context(TBContext(logdir=logdir, data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=10, allowed_statuses=api_pb2.Status.values()
    )
    response = list_session_groups.Handler(RequestContext(), context, "", request).run()
    return {group.name: group for group in response.session_groups}


def test_the_hparams_table_has_each_run_once_with_its_latest_settings_and_scores(lenet):
    lenet("--out sweep/a --epochs 1 --lr 0.02 --schedule step --lr-milestones 1,2 --nesterov")
    lenet("--out sweep/b --stop-after-steps 3")
    lenet("--resume sweep/b --lr 0.01")
    rows = hparams_table("sweep")
    assert list(rows) == ["a/tensorboard", "b/tensorboard"]
    for name, lr in (("a", 0.02), ("b", 0.01)):
        row = rows[f"{name}/tensorboard"]
        assert row.hparams["peak_lr"].number_value == lr
        scores = {score.name.tag: score.value for score in row.metric_values}
        assert scores["val/top1"] == pytest.approx(summary(f"sweep/{name}")["val"]["top1"])
    first = rows["a/tensorboard"].hparams
    assert (first["arch"].string_value, first["nesterov"].bool_value) == ("lenet", True)
    assert first["lr_milestones"].string_value == "1.0,2.0"
    (file,) = Path("sweep/b/tensorboard").iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    tags = [value.tag for event in events for value in event.summary.value]
    assert tags.count(metadata.SESSION_START_INFO_TAG) == 1
