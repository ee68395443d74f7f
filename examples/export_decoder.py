"""Export a model whose loop ends on a tensor's value, and run it in Paddle Inference and in ONNX Runtime.

The last step needs `pip install paddle2onnx onnxruntime`, and is left out without them.
"""

import importlib.util
import tempfile

import numpy as np
import paddle
from paddle import nn

import astjit

END, MAX_LENGTH = 0, 20


class GreedyDecoder(nn.Layer):
    def __init__(self, words=8, width=16):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.cell = nn.Linear(width, width)
        self.head = nn.Linear(width, words)

    def forward(self, state):
        tokens = paddle.ones([1], "int64")
        for _ in range(MAX_LENGTH):
            state = paddle.sin(3 * self.cell(state + self.embedding(tokens[-1:])))
            token = self.head(state).argmax(-1)
            tokens = paddle.concat([tokens, token])
            if token == END:
                break
        return tokens


def with_paddle_inference(path):
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    return lambda state: predictor.run([paddle.to_tensor(state)])[0].tolist()


def with_onnx_runtime(path):
    import onnxruntime
    import paddle2onnx

    paddle2onnx.export(f"{path}.json", f"{path}.pdiparams", f"{path}.onnx", opset_version=17, optimize_tool=None)
    onnxruntime.set_default_logger_severity(3)  # errors only
    session = onnxruntime.InferenceSession(f"{path}.onnx")
    return lambda state: session.run(None, {"state": state})[0].tolist()


def main():
    paddle.seed(0)
    decoder = GreedyDecoder()
    decoder.eval()
    states = np.random.default_rng(0).normal(size=(10, 1, 16)).astype("float32")

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/decoder"
        astjit.export(decoder, path, [(paddle.to_tensor(state),) for state in states[:2]])
        runtimes = {"Paddle Inference": with_paddle_inference(path)}
        if importlib.util.find_spec("paddle2onnx") and importlib.util.find_spec("onnxruntime"):
            runtimes["ONNX Runtime"] = with_onnx_runtime(path)

    expected = [decoder(paddle.to_tensor(state)).tolist() for state in states[2:]]
    print("lengths in eager:", [len(tokens) for tokens in expected])
    for name, run in runtimes.items():
        assert [run(state) for state in states[2:]] == expected
        print(f"{name} gives the same tokens")


if __name__ == "__main__":
    main()
