"""Runs a smoke test of one library and prints a `ProbeResult` as JSON.

`edge-client doctor` runs this module in a subprocess, because an incompatible build can crash the interpreter.
"""

import os
import sys

import msgspec


class ProbeResult(msgspec.Struct, frozen=True):
    version: str
    has_cuda: bool = False
    numpy_error: str | None = None
    provider_errors: dict[str, str] = {}
    """The result for each requested provider that is installed: an error message, or "" if it ran the model."""


def probe_torch() -> ProbeResult:
    """Take one training step on each device, and convert an array to a tensor and back."""
    import numpy as np
    import torch

    has_cuda = torch.cuda.is_available()
    for device in ("cpu", "cuda") if has_cuda else ("cpu",):
        # Some builds import successfully and crash only in the first convolution.
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(14, 2))
        inputs = torch.rand(2, 3, 16, 16, device=device)
        loss = model.to(device)(inputs).square().mean()
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(0.01 * gradient)
            if not model(inputs).square().mean() < loss:
                sys.exit(f"a training step on {device} did not reduce the loss")
    numpy_error = None
    try:
        torch.from_numpy(np.ones(1, np.float32)).numpy()
    except (RuntimeError, TypeError) as error:
        numpy_error = f"NumPy {np.__version__} ({error})"
    return ProbeResult(str(torch.__version__), has_cuda=has_cuda, numpy_error=numpy_error)


def probe_onnxruntime(opset: str, ir_version: str, *providers: str) -> ProbeResult:
    """Run a convolution in the format `opset` and `ir_version` on each of `providers` that is installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import numpy as np
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]> probe (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) '
        "<float[1, 1, 1, 1] weight = {2}> { y = Conv(x, weight) }"
    ).SerializeToString()

    def run_provider(provider: str) -> str:
        try:
            session = onnxruntime.InferenceSession(model, providers=[provider], enable_fallback=0)
            (output,) = session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
        except Exception as error:  # onnxruntime's exceptions have no common base class
            return str(error).strip().partition("\n")[0] or type(error).__name__
        if provider not in session.get_providers():
            return "its libraries did not load"
        return "" if (output == 2).all() else f"the output is {output.flat[0]}, expected 2"

    installed_providers = [name for name in providers if name in onnxruntime.get_available_providers()]
    return ProbeResult(
        onnxruntime.__version__, provider_errors={name: run_provider(name) for name in installed_providers}
    )


if __name__ == "__main__":
    library, *arguments = sys.argv[1:]
    print(msgspec.json.encode(probe_torch() if library == "torch" else probe_onnxruntime(*arguments)).decode())
