//! `tgi_trtllm._native`: joins the router, the bridge and the backends for Python.

use pyo3::prelude::*;

mod errors;
mod executor;
mod images;
mod logging;
mod offline;
mod port;
mod router;
mod server;
mod transcript;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::executor::Executor;
    #[pymodule_export]
    use crate::offline::{Inbox, Offline};
    #[pymodule_export]
    use crate::port::{Channel, Port, run_synthetic};
    #[pymodule_export]
    use crate::router::{Router, sampling_default_names};
    #[pymodule_export]
    use crate::server::{Server, flags};
    #[pymodule_export]
    use crate::transcript::TranscriptEncoder;
    #[pymodule_export]
    use crate::{logging::init_logging, logging::log};
}
