"""Places, streams, events and generators on a simulated host."""

import random
import sys

import numpy as np
import paddle
import pytest
from paddle import CUDAPlace as ImportedBeforeTheCell

from opmatrix.testing import inject

in_a_cell = pytest.mark.opmatrix(cells="neither", hosts="sm90")
core = paddle.base.core


@in_a_cell
def test_places_are_told_apart_under_every_alias():
    for owner in (paddle, paddle.base, paddle.framework, core):
        kinds = (owner.CPUPlace, owner.CUDAPlace, owner.CUDAPinnedPlace)
        places = (paddle.CPUPlace(), paddle.CUDAPlace(1), paddle.CUDAPinnedPlace())
        assert [[isinstance(place, kind) for kind in kinds] for place in places] == np.eye(3, dtype=bool).tolist()
    assert list(map(str, places)) == ["Place(cpu)", "Place(gpu:1)", "Place(gpu_pinned)"]
    assert len({*places, paddle.CUDAPlace(0), paddle.CUDAPlace(1), *paddle.static.cuda_places([1])}) == 4
    assert paddle.framework._current_expected_place() == paddle.CUDAPlace(0)
    place = paddle.ones([1]).place
    assert place._equals(paddle.CUDAPlace(0))
    assert paddle.CPUPlace() != place
    assert not isinstance(place, paddle.CUDAPlace)


@in_a_cell
@pytest.mark.parametrize("index", [-1, 8])
def test_a_gpu_that_is_not_there_is_refused(index):
    with pytest.raises(ValueError, match="8 GPUs"):
        paddle.CUDAPlace(index)


@in_a_cell
@pytest.mark.parametrize(
    ("place", "make"),
    [
        ("gpu:0", lambda x: x),
        ("gpu:0", lambda x: x.cpu().cuda()),
        ("gpu:3", lambda x: x.cuda(3)),
        ("gpu:0", lambda x: x.cpu().to("cuda")),
        ("gpu:0", lambda x: x.cpu().to(paddle.get_device())),
        ("gpu:0", lambda x: x.cpu().to(x)),
        ("gpu:1", lambda x: x.to("gpu:1", "bfloat16")),
        ("gpu:2", lambda x: x._copy_to(paddle.CUDAPlace(2), False)),
        ("gpu:0", lambda x: paddle.arange(1, 3, device="cuda")),
        ("gpu:1", lambda x: paddle.ones([2], device=paddle.device("cuda:1")).cumsum()),
        ("gpu:1", lambda x: paddle.to_tensor([1, 2], place=paddle.CUDAPlace(1))),
        ("gpu:0", lambda x: x.pin_memory() * 1),
        ("gpu:0", lambda x: x.cpu() * paddle.ones([2])),
        ("cpu", lambda x: x.cpu()),
        ("cpu", lambda x: (x.cpu().detach() * 1)[:2]),
        ("cpu", lambda x: paddle.arange(1, 3, device="cpu")),
        ("gpu_pinned", lambda x: x.pin_memory()),
        ("gpu_pinned", lambda x: paddle.tensor([1, 2], pin_memory=True)),
        ("gpu_pinned", lambda x: paddle.to_tensor(x.numpy(), place=paddle.CUDAPinnedPlace())),
    ],
)
def test_a_tensor_says_where_it_was_put(place, make):
    tensor = make(paddle.to_tensor([1.0, 2.0]))
    assert str(tensor.place) == f"Place({place})"
    assert tensor.is_cuda == place.startswith("gpu:")
    assert tensor.astype("float32").tolist() == [1, 2]


@in_a_cell
def test_a_move_copies_unless_the_tensor_is_there():
    x = paddle.zeros([1])
    x.cpu().add_(paddle.ones([1]))
    assert x.item() == 0
    assert x.cuda() is x.to(x.place) is x.to("gpu") is x


@in_a_cell
def test_a_layer_moves_and_keeps_its_weights():
    layer = paddle.nn.Linear(2, 2)
    weight = layer.weight.numpy()
    assert layer.weight.pin_memory().place.is_cuda_pinned_place()
    assert layer.to("cpu").weight.place.is_cpu_place()
    assert layer.cuda(2).weight.place == paddle.CUDAPlace(2)
    assert layer.to("gpu")(paddle.eye(2)).tolist() == weight.tolist()
    assert layer.weight.place == paddle.CUDAPlace(0)


@in_a_cell
def test_native_code_takes_a_simulated_place_and_other_libraries_get_the_cpu():
    x = paddle.zeros([2])
    x.get_tensor().set(np.float32([1, 2]), paddle.CUDAPlace(0))
    assert np.from_dlpack(x).tolist() == [1, 2]
    assert not hasattr(x, "__cuda_array_interface__")


@in_a_cell
def test_the_current_device_decides_where_new_tensors_are(monkeypatch):
    earlier = paddle.ones([1])
    monkeypatch.setenv("FLAGS_selected_gpus", "5")
    assert paddle.set_device("gpu") == paddle.ones([1]).place == paddle.CUDAPlace(5)
    with paddle.device.device_guard("cpu"):
        assert (paddle.get_device(), paddle.ones([1]).is_cuda) == ("cpu", False)
    paddle.cuda.set_device(2)
    assert (paddle.cuda.current_device(), earlier.get_device()) == (2, 0)


@in_a_cell
@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_a_guard_changes_the_current_stream_for_a_while():
    default, side = paddle.device.current_stream().stream_base, paddle.cuda.Stream()
    with paddle.device.stream_guard(paddle.device.Stream(stream_base=side.stream_base)):
        assert paddle.cuda.current_stream().stream_base is side.stream_base
        assert paddle.device.current_stream("gpu:1").stream_base is not side.stream_base
        paddle.ones([1])._record_stream()
        with paddle.device.cuda.stream_guard(older := paddle.device.cuda.Stream()):
            assert paddle.device.cuda.current_stream() is older
    assert paddle.device.current_stream().stream_base is default
    assert len({default.cuda_stream, side.stream_base.cuda_stream, older.cuda_stream}) == 3


@in_a_cell
def test_events_are_done_at_once_and_timed_only_on_request():
    stream = paddle.device.Stream()
    start, end = (stream.record_event(paddle.device.Event(enable_timing=True)) for _ in range(2))
    stream.wait_event(end)
    stream.wait_stream(paddle.device.current_stream())
    assert end.query()
    assert start.elapsed_time(end) == -end.elapsed_time(start) >= 0
    with pytest.raises(OSError, match="enable_timing"):
        start.elapsed_time(stream.record_event())
    with pytest.raises(TypeError, match="CUDAEvent"):
        stream.stream_base.wait_event(end)


@in_a_cell
def test_memory_is_all_free():
    for owner in (paddle.cuda, paddle.device, paddle.device.cuda):
        owner.empty_cache()
        owner.reset_max_memory_allocated()
        assert owner.memory_allocated() == owner.max_memory_reserved(1) == 0
    assert paddle.cuda.mem_get_info() == (paddle.cuda.get_device_properties().total_memory,) * 2


@in_a_cell
def test_a_saved_gpu_state_replays_random_numbers():
    from paddle.distributed.fleet.recompute.recompute import switch_rng_state_tracker

    states, state = paddle.get_cuda_rng_state(), paddle.cuda.get_rng_state()
    drawn = paddle.rand([4]).tolist()
    assert len(states) == len(paddle.get_rng_state()) == core.get_cuda_device_count() == 8
    with switch_rng_state_tracker(states, {}, np.random.get_state(), random.getstate()):
        assert paddle.rand([4]).tolist() == drawn
    assert paddle.rand([4]).tolist() != drawn
    core.default_cuda_generator(0).set_state(state)
    assert paddle.rand([4]).tolist() == drawn


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda: paddle.CUDAPlace(0)),
        (RuntimeError, lambda: ImportedBeforeTheCell(0)),
        (RuntimeError, lambda: paddle.ones([1]).pin_memory()),
        (ValueError, lambda: paddle.ones([1]).cuda()),
        (ValueError, lambda: paddle.ones([1]).to("gpu")),
        (ValueError, lambda: paddle.device.cuda.memory_allocated()),
        (NameError, lambda: paddle.device.Stream()),
        (TypeError, lambda: paddle.device.current_stream()),
        (AttributeError, lambda: paddle.ones([1])._record_stream()),
    ],
)
@in_a_cell
def test_the_cpu_host_refuses_as_a_cpu_build_does_and_lives(error, call):
    with inject("neither", "cpu"), pytest.raises(error):
        call()


@pytest.mark.opmatrix(cells="neither", faults="no-device")
def test_without_a_device_tensors_are_on_the_cpu():
    assert not paddle.ones([1]).is_cuda
    assert str(paddle.CUDAPinnedPlace()) == "Place(gpu_pinned)"
    with pytest.raises(OSError, match="CUDA error"):
        paddle.ones([1]).cuda()


@in_a_cell
def test_an_inner_cell_has_devices_of_its_own():
    paddle.set_device("gpu:3")
    pinned, stream = paddle.ones([1]).pin_memory(), paddle.device.current_stream().stream_base
    with inject("neither"):
        assert (paddle.get_device(), pinned.is_cuda) == ("gpu:0", True)
        paddle.device.set_stream(paddle.device.Stream("gpu:3"))
    assert (paddle.get_device(), pinned.is_cuda) == ("gpu:3", False)
    assert paddle.device.current_stream().stream_base is stream


def test_what_was_imported_in_a_cell_follows_the_host_of_the_moment():
    with inject("neither"):
        from paddle import CPUPlace, CUDAPlace
        from paddle._C_ops import add
        from paddle.device import current_stream

        x = paddle.ones([1], "bfloat16").pin_memory()
    with inject("neither", "sm90"):
        assert add(x, x).place == current_stream().device == CUDAPlace(0)
    assert x.place == CPUPlace()
    assert type(CPUPlace()) is paddle.CPUPlace
    if not paddle.is_compiled_with_cuda():
        for call in (lambda: add(x, x), lambda: CUDAPlace(0)):
            with pytest.raises(RuntimeError):
                call()


def test_paddle_is_left_as_it_was():
    def contents():
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    names = ("paddle", "paddle._C_ops", "paddle.base.core", "paddle.base.libpaddle", "paddle.cuda", "paddle.device")
    owners = [*map(sys.modules.get, names), paddle.device._self, paddle.Tensor, paddle.CUDAPlace, paddle.nn.Layer]
    before, device = contents(), paddle.get_device()
    with inject("neither"), inject("neither", "cpu"), inject("neither"):
        paddle.set_device("gpu:1")
        assert contents() != before
    assert (contents(), paddle.get_device()) == (before, device)
