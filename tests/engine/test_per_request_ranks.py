"""`"speculation": false` is allowed only once every rank, in a process of its own, has reported the hook."""

import pytest

from support import hosts, kernels
from support.needs import needs

pytestmark = [needs(modules=["mpi4py"], programs=["gcc", "mpirun"]), pytest.mark.slow]


@pytest.mark.parametrize(
    ("second_rank", "reason"),
    [
        ({}, None),
        ({"STANDIN_FAR_RANK": "1"}, None),
        ({"STANDIN_BARE_RANK": "1"}, "engine rank 1 has not reported the hook per-request"),
    ],
    ids=["beside", "on-another-machine", "without-the-package"],
)
def test_every_rank_must_have_the_hook(tmp_path, second_rank, reason):
    # With a kernel that needs repair, a rank without the package would stop the start.
    env = kernels.host_with_kernel(tmp_path, kernels.fixed(kernels.mha()), STANDIN_LAUNCH="siblings")
    flags = ("--tp_size", "2", "--harmony-per-request")
    with hosts.siblings(tmp_path, env | second_rank), hosts.serve("B", *flags, env=env) as server:
        assert hosts.status(server)["per_request"] == {"available": reason is None, "reason": reason}
        assert server.chat("Hi", speculation=False).status == (400 if reason else 200)
        assert server.chat("Hi").content == "Done."
