"""Upper limits on input sizes. Each is well above real use."""

MAX_TASK_BYTES = 8 << 20
MAX_MODEL_BYTES = 1 << 30
MAX_TENSORS = 10_000
MAX_CLIENTS = 20_000
MAX_SECURE_MIN_CLIENTS = 100  # a secure aggregation group has up to 2.5 times `rounds.min_clients` members
MAX_MESSAGE_BYTES = 64_000
