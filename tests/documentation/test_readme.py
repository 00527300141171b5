"""Runs the README's commands with a loopback host, and checks the task file example and the documentation's links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fedbn.task import load_task
from tests.support.brokers import find_executable, find_free_port
from tests.support.processes import Process, Processes
from tests.support.tasks import make_stripe_images

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def parse_commands(code_block):
    return [shlex.split(line.rstrip(" &")) for line in code_block.splitlines() if not line.startswith("pip ")]


def create_host_directory(directory):
    """Write the `photos` directory and the `new.jpg` file that the README's commands read, and return `directory`."""
    arrays = make_stripe_images(directory.name, 30)
    for index, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        path = directory / "photos" / ("top", "middle", "bottom")[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    Image.fromarray(arrays["x_test"][0]).save(directory / "new.jpg", quality=100)
    return directory


def test_readme_commands_train_export_and_predict(tmp_path):
    _, server_block, client_block = read_code_blocks("README.md", "sh")
    server_block = server_block.replace("laptop.local", f"127.0.0.1 --port {find_free_port()}")
    init_command, provision_command, broker_command, serve_command = parse_commands(server_block)
    server_directory = create_host_directory(tmp_path / "laptop")
    with Processes(tmp_path) as processes:
        for command in (init_command, provision_command):
            processes.start(*command, cwd=server_directory).assert_success()
        task_file = server_directory / "task.toml"
        task_file.write_text(task_file.read_text().replace("count = 30", "count = 3"))
        broker_command[0] = find_executable(broker_command[0])
        broker = Process(tmp_path / "mosquitto.log", broker_command, cwd=server_directory)
        try:
            running_processes = [processes.start(*serve_command, cwd=server_directory)]
            for client_id in ("pi-2", "pi-1"):
                client_directory = create_host_directory(tmp_path / client_id)
                shutil.copytree(server_directory / "fleet" / client_id, client_directory / client_id)
                join_command, export_command, predict_command = parse_commands(client_block.replace("pi-1", client_id))
                running_processes.append(processes.start(*join_command, cwd=client_directory))
            for process in running_processes:
                process.assert_success()
        finally:
            broker.kill()
        processes.start(*export_command, cwd=client_directory).assert_success()
        assert processes.start(*predict_command, cwd=client_directory).assert_success().split("\t")[1] == "top"
        (script,) = read_code_blocks("README.md", "python")
        assert processes.start("python", "-c", script, cwd=client_directory).assert_success() == "top\n"


def test_documented_task_file_is_valid(tmp_path):
    (tmp_path / "task.toml").write_text(read_code_blocks("docs/task-file.md", "toml")[0])
    assert load_task(tmp_path / "task.toml").rounds.min_clients == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
