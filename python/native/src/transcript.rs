//! The router's chat renderer with no backend behind it, for `capture`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tgi_trtllm_bridge::TokenId;
use tgi_trtllm_router::Model;

use crate::errors::user_error;
use crate::router::options;

#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct TranscriptEncoder(Model);

#[pymethods]
impl TranscriptEncoder {
    #[new]
    fn new(config: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (py, config) = (config.py(), options(config)?);
        let model = py.detach(|| Model::load(config));
        model.map(Self).map_err(user_error)
    }

    fn encode(&self, py: Python<'_>, body: &str) -> PyResult<(Vec<TokenId>, Vec<bool>)> {
        let encoded = py.detach(|| self.0.encode_transcript(body));
        encoded.map_err(user_error)
    }
}
