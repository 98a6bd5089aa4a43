import pytest

from opmatrix.text import plain


@pytest.mark.gpu
def test_check(job, perform):
    """One check on one provider. The bodies are those of `opmatrix check`; GpuRun supplies both fixtures."""
    result = perform(job)
    if result.status == "not run":
        pytest.skip(result.summary)
    if result.outcome == "expected failure":
        pytest.xfail(result.summary)
    if result.status == "failed":
        pytest.fail(plain(result.detail), pytrace=False)
