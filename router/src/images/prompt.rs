//! Where images stand in a prompt: as Markdown, as placeholders, and at last as tokens.

use std::ops::Range;
use std::sync::Arc;

use tgi_trtllm_bridge::{Image, ImageTokens, LoadedImage, TokenId};

use crate::Error;

/// Puts the model's marker in the place of each of TGI's `![](URL)`, and gives the URLs. Any other
/// link, such as a relative path, is text.
pub(crate) fn from_markdown(text: &str, tokens: &ImageTokens) -> (String, Vec<Arc<str>>) {
    const OPEN: &str = "![](";
    let is_url = |link: &str| {
        let has = |scheme: &str| {
            (link.get(..scheme.len())).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
        };
        ["data:", "http://", "https://"].into_iter().any(has)
    };
    let mut pieces = text.split(OPEN);
    let (mut marked, mut urls) = (String::from(pieces.next().unwrap_or_default()), Vec::new());
    for piece in pieces {
        match piece.split_once(')').filter(|(link, _)| is_url(link)) {
            Some((url, rest)) => {
                urls.push(url.into());
                marked.extend([&tokens.marker, rest]);
            }
            None => marked.extend([OPEN, piece]),
        }
    }
    (marked, urls)
}

pub(crate) fn check_placeholders(
    text: &str,
    images: usize,
    tokens: &ImageTokens,
) -> Result<(), Error> {
    let placeholder = &tokens.placeholder;
    let found = text.matches(placeholder).count();
    let cure = match found.cmp(&images) {
        std::cmp::Ordering::Equal => return Ok(()),
        std::cmp::Ordering::Greater => "take it out of the text, as each image brings its own",
        std::cmp::Ordering::Less => "the chat template does not print it for every image",
    };
    let counts =
        format!("has {images} image(s), and its prompt holds `{placeholder}` {found} time(s)");
    Err(Error::invalid("input", format!("{counts}; {cure}")))
}

/// The text is tokenized only after this, as by transformers: an expansion's edges can merge with
/// the text around it.
pub(super) fn expand(text: &str, images: &[LoadedImage], tokens: &ImageTokens) -> String {
    let expansions = images.iter().map(|image| image.expansion.as_str());
    let pieces = text.split(&tokens.placeholder).zip(expansions.chain([""]));
    pieces.flat_map(<[_; 2]>::from).collect()
}

/// Finds each image among the ids, in which every image token must be one of theirs.
pub(crate) fn locate(
    ids: &[TokenId],
    images: Vec<LoadedImage>,
    tokens: &ImageTokens,
) -> Result<Vec<Image>, Error> {
    let positions: Vec<_> = (0..ids.len()).filter(|&at| ids[at] == tokens.id).collect();
    let (id, found) = (tokens.id, positions.len());
    let expected: usize = images.iter().map(|image| image.tokens).sum();
    if found != expected {
        let problem =
            format!("holds the image token {id} {found} time(s), and its images fill {expected}");
        return Err(Error::invalid("input", problem));
    }
    let mut taken = 0;
    let place = |image: LoadedImage| {
        let start = positions[taken];
        taken += image.tokens;
        Image {
            start,
            end: positions[taken - 1] + 1,
            processed: image.processed,
        }
    };
    Ok(images.into_iter().map(place).collect())
}

/// Follows a truncation that took `cut` out of the ids.
pub(crate) fn follow_cut(images: &mut Vec<Image>, cut: Range<usize>) -> Result<(), Error> {
    images.retain(|image| image.start < cut.start || image.end > cut.end);
    for image in images.iter_mut().filter(|image| image.end > cut.start) {
        if image.start < cut.end {
            let problem = "would cut through an image; keep more tokens, or leave that image out";
            return Err(Error::invalid("truncate", problem));
        }
        (image.start, image.end) = (image.start - cut.len(), image.end - cut.len());
    }
    Ok(())
}
