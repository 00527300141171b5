"""Text classification: two clients have reviews of different products, and no text leaves either one."""

import random
from pathlib import Path

from commands import enter_work_directory, train_export_predict

PHRASES_BY_LABEL = {
    "positive": ["excellent", "a delight", "worth the money", "really good", "superb"],
    "negative": ["awful", "a letdown", "a waste of money", "really poor", "dreadful"],
}
TOPICS = {"hotels": ["room", "breakfast", "pool", "view", "bed"], "phones": ["battery", "screen", "camera", "case"]}
PREFIXES = ["", "Honestly, ", "I think ", "After a week, ", "My sister says "]


def make_data(directory: Path) -> tuple[list[str], str]:
    random.seed(0)
    for client_id, topics in TOPICS.items():
        lines = ["text,label"]
        for label in random.choices(list(PHRASES_BY_LABEL), k=200):
            prefix, topic, phrase = map(random.choice, (PREFIXES, topics, PHRASES_BY_LABEL[label]))
            text = f"{prefix}the {topic} was {phrase}."
            lines.append(f'"{text}",{label}')
        (directory / f"{client_id}.csv").write_text("\n".join(lines))
    (directory / "new.txt").write_text("The lift was superb!\nWhat a dreadful lobby.\n")
    return [f"{client_id}.csv" for client_id in TOPICS], "new.txt"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()), rounds=10)
