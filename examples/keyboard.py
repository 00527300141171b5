"""Next-word prediction: two clients train one keyboard model on text files with one message per line."""

import random
from pathlib import Path

from commands import enter_work_directory, train_export_predict

COMMON_PHRASES = ["see you later", "thank you very much", "on my way home", "call me when you can"]
PHRASES_BY_CLIENT = {
    "commuter": ["the train is late again", "lunch at noon"],
    "dog-owner": ["the dog needs a walk", "dinner at eight"],
}


def make_data(directory: Path) -> tuple[list[str], str]:
    random.seed(0)
    for client_id, phrases in PHRASES_BY_CLIENT.items():
        messages = [", ".join(random.sample(COMMON_PHRASES + phrases, 2)).capitalize() for _ in range(150)]
        (directory / f"{client_id}.txt").write_text("\n".join(messages))
    (directory / "new.txt").write_text("Thank you very\nOn my way\n")
    return [f"{client_id}.txt" for client_id in PHRASES_BY_CLIENT], "new.txt"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()))
