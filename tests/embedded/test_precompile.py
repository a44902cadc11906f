import pytest

from tgi_trtllm._embedded.worker.precompile import launchers_kept_apart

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
