"""`astjit.create_predictor`, called as the deployment code of PaddleOCR, PaddleX and PaddleDetection calls Paddle's."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest
from agreement import ran_natively, recordings
from paddle import inference
from saved_models import Reader, assert_close, config_of, image, save, save_old, saved_net

import astjit
from astjit.targets.cpu.llvm import threads


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    stem = tmp_path_factory.mktemp("saved") / "inference"
    return saved_net(stem), stem


def by_handles(predictor, *arrays):
    for name, array in zip(predictor.get_input_names(), arrays, strict=True):
        handle = predictor.get_input_handle(name)
        handle.reshape(array.shape)
        handle.copy_from_cpu(array)
    assert predictor.run() is None
    predictor.clear_intermediate_tensor()
    predictor.try_shrink_memory()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def described(predictor):
    handles = {name: predictor.get_input_handle(name) for name in predictor.get_input_names()}
    handles |= {name: predictor.get_output_handle(name) for name in predictor.get_output_names()}
    return [(name, handle.shape(), handle.type(), handle.lod()) for name, handle in handles.items()]


def test_it_answers_as_paddles_does_and_compiles_once_for_all_sizes(saved):
    net, stem = saved
    ours, paddles = astjit.create_predictor(config_of(stem)), inference.create_predictor(config_of(stem))
    for shape in ([2, 3, 16, 24], [3, 3, 20, 32], [1, 3, 12, 40]):
        strided = image(*shape[::-1]).numpy().T
        assert_close(by_handles(ours, strided), net(paddle.to_tensor(strided)))
        by_handles(paddles, strided.copy())
        assert described(ours) == described(paddles)
    assert ran_natively(ours._model) and recordings(ours._model) == 1


def test_handles_last_and_data_are_copied_or_shared(saved):
    (net, stem), x = saved, image(1, 3, 8, 8)
    predictor = astjit.create_predictor(inference.Config(str(stem.parent)))
    given, taken = predictor.get_input_handle("image"), predictor.get_output_handle(predictor.get_output_names()[0])
    given.copy_from_cpu(array := x.numpy())
    array[:] = 0
    predictor.run()
    assert_close(first := taken.copy_to_cpu(), wanted := net(x)[0])
    for shared in (x, x.get_tensor()):
        given.share_external_data(shared)
        x.scale_(2.0)
        predictor.run()
        assert_close(taken.copy_to_cpu(), net(x)[0])
    assert_close([first, predictor.run([x + 1])], [wanted, net(x + 1)])


def test_clones_serve_threads_with_one_compilation(saved):
    net, stem = saved
    predictor, inputs = astjit.create_predictor(config_of(stem)), [image(2, 3, 16, 8 * n) for n in range(2, 8)]
    predictor.run(inputs[:1])
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda x: by_handles(predictor.clone(), x.numpy()), inputs)), list(map(net, inputs)))
    assert recordings(predictor._model) == 1


def test_a_model_in_memory_in_either_format(saved, tmp_path):
    old = save_old(lambda x: paddle.static.nn.conv2d(x, 2, 1), tmp_path / "old", x=[-1, 3, 4, 4])
    for wanted, stem, suffix in ((*saved, ".json"), (old, tmp_path / "old", ".pdmodel")):
        program, weights = (Path(f"{stem}{each}").read_bytes() for each in (suffix, ".pdiparams"))
        config = inference.Config()
        config.set_model_buffer(program, len(program), weights, len(weights))
        assert_close(astjit.create_predictor(config).run([image(2, 3, 4, 4)]), wanted(image(2, 3, 4, 4)))


def test_the_configs_thread_count_holds_during_a_run(saved):
    count = ctypes.CFUNCTYPE(ctypes.c_int64)(threads.install().address("astjit_thread_count"))
    config, before, seen = config_of(saved[1]), count(), []
    config.set_cpu_math_library_num_threads(before + 1)
    predictor = astjit.create_predictor(config)
    predictor._model.register_forward_pre_hook(lambda *_: seen.append(count()))
    predictor.run([image(1, 3, 4, 4)])
    assert (seen, count()) == ([before + 1], before)


def test_mistakes_get_clear_errors(saved):
    predictor = astjit.create_predictor(config_of(saved[1]))
    for error, message, mistake in [
        (ValueError, "'image' holds nothing yet", predictor.run),
        (ValueError, r"no input 'x'; it has \['image'\]", lambda: predictor.get_input_handle("x")),
        (ValueError, "given 0 tensors", lambda: predictor.run([])),
        (ValueError, r"'image' has 4 axes.*\[3, 4\]", lambda: predictor.run([image(3, 4)])),
        (TypeError, "list of tensors", lambda: predictor.run([np.ones(3)])),
        (TypeError, "NumPy array", lambda: predictor.get_input_handle("image").copy_from_cpu([1.0])),
        (TypeError, "Config, not str", lambda: astjit.create_predictor("model")),
        (FileNotFoundError, "absent", lambda: astjit.create_predictor(inference.Config(f"{saved[1]}-absent"))),
        (ValueError, "names no model", lambda: astjit.create_predictor(inference.Config())),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_paddles_own_serves_another_device_a_model_without_python_and_the_switch(saved, tmp_path, monkeypatch):
    class OnGpu(inference.Config):
        def use_gpu(self):  # a Paddle without CUDA ignores `enable_use_gpu`
            return True

    stem = save(Reader(1, 1), tmp_path / "reader", [1])
    for config, reason in ((OnGpu(config_of(saved[1])), "another device"), (config_of(stem), "read_file")):
        with pytest.warns(astjit.FallbackWarning, match=f"AJ305.*{reason}") as caught:
            assert isinstance(astjit.create_predictor(config), inference.Predictor)
        assert len(caught) == 1
    monkeypatch.setenv("ASTJIT_DISABLE", "1")
    assert isinstance(astjit.create_predictor(config_of(saved[1])), inference.Predictor)


DEPLOYMENT = """
import sys, numpy as np, paddle
from paddle.inference import Config, create_predictor

layer = paddle.jit.load(sys.argv[1])
print(*(float(layer(paddle.ones([2, 3, 16, 24]))[1]) for _ in range(3)))
paddle.enable_static()  # as PaddleDetection's does
predictor = create_predictor(Config(sys.argv[1] + ".json", sys.argv[1] + ".pdiparams"))
for width in (24, 32, 40):
    predictor.get_input_handle("image").copy_from_cpu(np.ones([2, 3, 16, width], "float32"))
    predictor.run()
    print(predictor.get_output_handle(predictor.get_output_names()[1]).copy_to_cpu())
assert not paddle.in_dynamic_mode()
"""


def test_run_compile_puts_it_under_an_unchanged_script(saved, tmp_path, monkeypatch):
    (script := tmp_path / "deploy.py").write_text(DEPLOYMENT)
    monkeypatch.setenv("ASTJIT_LOG", "graphs")
    command = [sys.executable, "-m", "astjit", "run", "--compile", script, saved[1]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = float(saved[0](paddle.ones([2, 3, 16, 24]))[1])
    assert list(map(float, done.stdout.split())) == pytest.approx([wanted] * 6, rel=1e-5)
    assert "2 regions recorded, 2 compiled; 0 statements" in done.stderr
    assert " = native(" in done.stderr and "forward is one native call" in done.stderr
