from threading import Barrier

import pytest

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel, defer_launches
from tgi_trtllm._embedded.worker.precompile import launchers_kept_apart, run_side_by_side

MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1};
PyMODINIT_FUNC PyInit_launcher(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "kernel", %d);
  return module;
}
"""


def test_loading_a_launcher_again_does_not_change_another(tmp_path, monkeypatch):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with launchers_kept_apart():
        loaded = [build.compile_module_from_src(MODULE % n, "launcher") for n in (1, 2, 1)]
    assert [module.kernel for module in loaded] == [1, 2, 1]


def test_one_pass_compiles_its_kernels_at_once_and_each_only_once(monkeypatch):
    kernels = [Kernel(None, "any.cu", {"SIZE": size}, 32, 0) for size in (1, 2, 3, 1)]
    all_started, compiled, loaded = Barrier(3), [], []

    def build(kernel):
        all_started.wait(20)
        compiled.append(kernel.constants["SIZE"])

    def forward():
        for kernel in kernels:
            kernel((1, 1))

    monkeypatch.setattr(Kernel, "compile", build)
    monkeypatch.setattr(Kernel, "load", lambda kernel: loaded.append(len(compiled)))
    run_side_by_side([forward, forward])
    assert (sorted(compiled), loaded) == ([1, 2, 3], [3] * 4)
    assert defer_launches.get() is None
