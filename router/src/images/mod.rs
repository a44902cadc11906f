//! From the URLs of a prompt's images to their tokens. The backend decodes and processes them.

pub(crate) mod prompt;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::{StreamExt, TryStreamExt, stream};
use tgi_trtllm_bridge::{ImageLoader, ImageTokens, LoadedImage, Ready};

use crate::fetch::{self, Fault};
use crate::workers::BlockingPool;
use crate::{Error, Model};

/// Of one request.
const READS_AT_ONCE: usize = 8;
/// Requests whose images the backend is given at once. It has a process for each.
const MOST_LOADS_AT_ONCE: usize = 8;

pub(crate) struct Images {
    model: Arc<Model>,
    loader: Option<Arc<dyn ImageLoader>>,
    decoding: BlockingPool,
    loading: BlockingPool,
}

impl Images {
    pub(crate) fn new(model: Arc<Model>, backend: &Ready) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
        Self {
            model,
            loader: (backend.image_loader.clone()).filter(|_| backend.capabilities.has("images")),
            decoding: BlockingPool::for_each_core(),
            loading: BlockingPool::new(cores.min(MOST_LOADS_AT_ONCE)),
        }
    }

    /// `None` for a model that takes only text.
    pub(crate) fn tokens(&self) -> Option<&ImageTokens> {
        self.loader.as_ref().map(|loader| loader.tokens())
    }

    pub(crate) fn check_count(&self, count: usize) -> Result<(), Error> {
        let most = self.model.config.images.max_images;
        match count {
            0 => Ok(()),
            _ if self.loader.is_none() && most > 0 => Err(self.only_text()),
            _ if count > most => {
                let problem = format!("has {count} image(s), and --max-images is {most}");
                Err(Error::invalid("input", problem))
            }
            _ => Ok(()),
        }
    }

    fn only_text(&self) -> Error {
        let (model, backend) = (self.model.name(), &self.model.config.backend);
        let problem = format!(
            "has an image (`image_url`, `input_image` or `image`), but {model} takes only text \
             on the {backend} backend"
        );
        Error::invalid("input", problem)
    }

    /// Gives `text` with the tokens of each image in the place of its placeholder, and the images.
    /// If they alone are more than `max_tokens`, it gives `None`.
    pub(crate) async fn load(
        &self,
        text: String,
        urls: Vec<Arc<str>>,
        max_tokens: usize,
        priority: i64,
    ) -> Result<Option<(String, Vec<LoadedImage>)>, Error> {
        self.check_count(urls.len())?;
        let loader = self.loader.clone().ok_or_else(|| self.only_text())?;
        let (count, spent) = (urls.len(), AtomicUsize::new(0));
        let reads = (0..count).map(|index| self.read(index, &urls[index], &spent, priority));
        let reads = stream::iter(reads.collect::<Vec<_>>()).buffered(READS_AT_ONCE);
        let files = reads.try_collect().await?;
        drop(urls);
        let load = move || {
            let images = loader.load(files, max_tokens);
            let images = images.map_err(|problem| Error::invalid("input", problem))?;
            let expanded = || prompt::expand(&text, &images, loader.tokens());
            let expanded = (images.len() == count).then(expanded);
            Ok(expanded.map(|text| (text, images)))
        };
        self.loading.run(priority, load).await
    }

    async fn read(
        &self,
        index: usize,
        url: &Arc<str>,
        spent: &AtomicUsize,
        priority: i64,
    ) -> Result<Vec<u8>, Error> {
        let most = self.model.config.images.max_image_bytes;
        let spend = |bytes| match spent.fetch_add(bytes, Relaxed) + bytes > most {
            true => Err(Fault::TooLarge),
            false => Ok(()),
        };
        let file = if fetch::is_data(url) {
            let url = url.clone();
            let decode = move || Ok(fetch::decode_data(&url));
            let file = self.decoding.run(priority, decode).await?;
            file.and_then(|file| spend(file.len()).map(|()| file))
        } else {
            self.model.fetcher.fetch(url, spend).await
        };
        let number = index + 1;
        file.map_err(|fault| {
            Error::invalid(
                "input",
                format!("has an image (number {number}) that {fault}"),
            )
        })
    }
}
