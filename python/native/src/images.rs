//! A Python backend's loader of images.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pythonize::depythonize;
use tgi_trtllm_bridge::{Image, ImageLoader, ImageTokens, LoadedImage};

use crate::errors::call_python;

/// The fields of [`ImageTokens`], and two functions. The first waits a moment for room, and says
/// whether there is any. The second loads a request's files.
#[derive(FromPyObject)]
pub(crate) struct ImageHooks(
    #[pyo3(from_py_with = read_tokens)] ImageTokens,
    Py<PyAny>,
    Py<PyAny>,
);

fn read_tokens(fields: &Bound<'_, PyAny>) -> PyResult<ImageTokens> {
    Ok(depythonize(fields)?)
}

impl ImageLoader for ImageHooks {
    fn tokens(&self) -> &ImageTokens {
        &self.0
    }

    fn load(&self, files: Vec<Vec<u8>>, max_tokens: usize) -> Result<Vec<LoadedImage>, String> {
        // Python cannot do this waiting alone. An image that the router has dropped is released
        // only when some thread next attaches.
        while !call_python(|py| self.1.call0(py)?.is_truthy(py))? {}
        let read = |loaded: PyResult<Bound<'_, PyAny>>| {
            let (expansion, tokens, processed): (_, _, Py<PyAny>) = loaded?.extract()?;
            Ok(LoadedImage {
                expansion,
                tokens,
                processed: Arc::new(processed),
            })
        };
        call_python(|py| {
            let files: Vec<_> = (files.into_iter().map(|file| PyBytes::new(py, &file))).collect();
            let loaded = self.2.bind(py).call1((files, max_tokens))?;
            loaded.try_iter()?.map(read).collect()
        })
    }
}

/// Each one's start, its end, and the very object that the loader gave.
pub(crate) fn image_fields(images: &[Image]) -> Vec<(usize, usize, Option<&Py<PyAny>>)> {
    let fields = images.iter();
    (fields.map(|image| (image.start, image.end, image.processed.downcast_ref()))).collect()
}
