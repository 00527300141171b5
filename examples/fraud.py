"""Fraud detection: class imbalance, missing values, a categorical feature, and per-bank currencies and CSV formats."""

import csv
import random
from pathlib import Path

from commands import enter_work_directory, train_export_predict


def make_payment(payment_id: int, currency_scale: float) -> dict[str, str]:
    is_fraud = random.random() < 0.12
    return {
        "payment_id": str(payment_id),
        "amount": f"{currency_scale * random.lognormvariate(4.5 if is_fraud else 3, 0.5):.2f}",
        "account_years": "" if random.random() < 0.15 else f"{random.expovariate(2 if is_fraud else 0.2):.1f}",
        "channel": random.choices(["shop", "web", "phone"], [1, 6, 3] if is_fraud else [6, 3, 1])[0],
        "label": "fraud" if is_fraud else "honest",
    }


def make_data(directory: Path) -> tuple[list[str], str]:
    random.seed(0)
    rows = [make_payment(index, 1) for index in range(400)]
    with (directory / "leeds.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])

    # This file has a title row, reordered uppercase headers, semicolon delimiters and decimal commas.
    columns = sorted(rows[0])
    payments = (make_payment(index, 30) for index in range(400))
    cells = [[payment[column].replace(".", ",") for column in columns] for payment in payments]
    with (directory / "brno.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Payments, March"], map(str.upper, columns), *cells])

    (directory / "new.csv").write_text("amount,account_years,channel\n14.20,9,shop\n160.00,,web\n")
    return ["leeds.csv", "brno.csv"], "new.csv"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()), rounds=10)
