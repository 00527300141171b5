"""`benchmarks.flower.nodes` with SecAgg+, following Flower's secure aggregation example."""

from pathlib import Path

from flwr.client import ClientApp
from flwr.client.mod import secaggplus_mod
from flwr.common import Context
from flwr.server import Grid, LegacyContext, ServerApp, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from benchmarks.flower.nodes import TimedFedAvg, create_client, read_job

server_app = ServerApp()
client_app = ClientApp(
    lambda context: create_client(Path(context.run_config["job_directory"]), context.node_config["id"]).to_client(),
    mods=[secaggplus_mod],
)


@server_app.main()
def run_server(grid: Grid, context: Context) -> None:
    job_directory = Path(context.run_config["job_directory"])
    job = read_job(job_directory)
    client_count = len(job["data_paths"])
    fit_workflow = SecAggPlusWorkflow(num_shares=client_count, reconstruction_threshold=client_count // 2 + 1)
    legacy_context = LegacyContext(context, ServerConfig(job["round_count"]), TimedFedAvg(job_directory, job))
    DefaultWorkflow(fit_workflow=fit_workflow)(grid, legacy_context)
