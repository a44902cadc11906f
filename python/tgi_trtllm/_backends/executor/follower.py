"""A rank other than the leader. It runs its share of each forward pass, and opens no port."""

import os
import sys

from tgi_trtllm._backends.executor import ranks
from tgi_trtllm._backends.executor.adapter import load_executor
from tgi_trtllm._errors import UserError


def main() -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    try:
        executor = load_executor(ranks.await_config(rank), leader=False)
    except UserError as error:
        print(f"Error on rank {rank}: {error}", file=sys.stderr, flush=True)
        # A normal exit would wait in MPI_Finalize for ranks that are waiting for this one.
        os._exit(1)
    executor.close()


if __name__ == "__main__":
    main()
