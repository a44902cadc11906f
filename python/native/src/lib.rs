//! `tgi_trtllm._native`: joins the router, the bridge and the backends for Python.

use pyo3::prelude::*;

mod port;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::port::{Channel, Port, run_synthetic};
}
