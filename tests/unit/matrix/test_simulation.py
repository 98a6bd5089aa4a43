import paddle
import pytest

from opmatrix.matrix.cells import HOSTS
from opmatrix.testing import inject, is_fake, provider_of

pytestmark = pytest.mark.opmatrix(cells="neither")
FLAG = "FLAGS_flash_attn_version"


@pytest.mark.opmatrix(hosts=["sm80", "sm90", "sm100", "sm103"])
def test_a_gpu_host_answers_under_every_alias(opmatrix_cell):
    major, minor = HOSTS[opmatrix_cell.host].capability
    for owner in (paddle, paddle.device, paddle.base, paddle.base.framework, paddle.base.core, paddle.framework.core):
        assert owner.is_compiled_with_cuda()
    for owner in (paddle.cuda, paddle.device, paddle.device.cuda):
        assert owner.get_device_capability() == (major, minor)
        assert (owner.get_device_properties(0).major, owner.get_device_properties().minor) == (major, minor)
        assert "fake" in owner.get_device_name()
        assert owner.device_count() == len(paddle.static.cuda_places()) == 8
    assert paddle.cuda.is_available()
    assert paddle.get_device() == paddle.device.get_device() == "gpu:0"
    assert 10 * major + minor in paddle.version.cuda_archs()
    assert paddle.version.cuda() == "12.9"
    assert not paddle.is_compiled_with_rocm()
    assert not paddle.is_compiled_with_xpu()
    assert not paddle.is_compiled_with_custom_device("npu")


def test_paddle_itself_still_computes_on_the_cpu():
    paddle.set_device("gpu:3")
    paddle.device.synchronize()
    assert paddle.get_device() == "gpu:3"
    layer = paddle.nn.Conv2D(1, 1, 1)
    result = layer(paddle.ones([1, 1, 2, 2]))
    assert result.place.is_gpu_place()
    assert result.get_tensor()._place().is_cpu_place()


def test_gpu_flags_work_beside_real_ones_and_belong_to_the_cell():
    paddle.set_flags({FLAG: 4, "FLAGS_check_nan_inf": False})
    assert paddle.base.framework.get_flags([FLAG, "FLAGS_check_nan_inf"]) == {FLAG: 4, "FLAGS_check_nan_inf": False}
    with inject("neither"):
        assert paddle.get_flags(FLAG) == {FLAG: 2}
    assert paddle.get_flags(FLAG) == {FLAG: 4}
    with pytest.raises(ValueError, match="FLAGS_nonsense"):
        paddle.get_flags("FLAGS_nonsense")


def test_a_gpu_host_supplies_marked_builtins():
    from paddle.distributed.communication import deep_ep

    for builtin in (deep_ep, paddle.nn.functional.flashmask_attention):
        assert is_fake(builtin)
        assert provider_of(builtin) == "paddle"


def test_a_cpu_host_fails_as_cpu_paddle_does_even_inside_a_gpu_host():
    with inject("neither", "cpu"):
        assert not paddle.is_compiled_with_cuda()
        assert not is_fake(paddle.nn.functional.flashmask_attention)
        assert (paddle.get_device(), paddle.version.cuda_archs(), paddle.version.cuda()) == ("cpu", [], "False")
        for query, kind in (
            (paddle.cuda.get_device_capability, NameError),
            (paddle.device.cuda.get_device_capability, ValueError),
            (paddle.static.cuda_places, AssertionError),
            (lambda: paddle.get_flags(FLAG), ValueError),
        ):
            with pytest.raises(kind):
                query()
        with pytest.raises(ModuleNotFoundError):
            import paddle.distributed.communication.deep_ep as deep_ep  # noqa: F401


@pytest.mark.opmatrix(faults="no-device")
def test_a_gpu_build_without_a_device():
    assert paddle.is_compiled_with_cuda()
    assert not paddle.cuda.is_available()
    assert paddle.static.cuda_places() == []
    with pytest.raises(OSError, match="CUDA error"):
        paddle.cuda.get_device_capability()
