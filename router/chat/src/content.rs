//! What a message says: text, and the images within it.

use std::mem::take;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// Its URL, which a template never sees.
    Image(Arc<str>),
}

impl Default for Content {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Image(_) => None,
        }
    }
}

impl Content {
    pub fn image(url: impl Into<Arc<str>>) -> Self {
        Self::Parts(vec![Part::Image(url.into())])
    }

    /// Puts `separator` wherever two texts meet. It is plain text unless there is an image.
    pub fn join(contents: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        let mut contents = contents.into_iter();
        let mut joined = Self::Parts(contents.next().unwrap_or_default().merged());
        contents.for_each(|more| joined.push(separator, more));
        Self::of(joined.into_parts())
    }

    /// Adds `more` at the end, after `separator` if two texts meet there.
    pub fn push(&mut self, separator: &str, more: Self) {
        let (mut parts, mut more) = (take(self).into_parts(), more.merged().into_iter());
        match (parts.last_mut(), more.next()) {
            (Some(Part::Text(last)), Some(Part::Text(first))) => last.extend([separator, &first]),
            (Some(Part::Text(last)), Some(image)) if last.is_empty() => {
                parts.pop();
                parts.push(image);
            }
            (_, first) => parts.extend(first.filter(|part| part.text() != Some(""))),
        }
        parts.extend(more);
        *self = Self::of(parts);
    }

    pub fn images(&self) -> impl Iterator<Item = &Arc<str>> {
        let parts = match self {
            Self::Text(_) => &[],
            Self::Parts(parts) => parts.as_slice(),
        };
        parts.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Image(url) => Some(url),
        })
    }

    /// The bytes of its text, and one for each part.
    pub fn text_size(&self) -> usize {
        let size = |part: &Part| part.text().map_or(0, str::len) + 1;
        match self {
            Self::Text(text) => text.len(),
            Self::Parts(parts) => parts.iter().map(size).sum(),
        }
    }

    /// The text, with `image_marker` for each image.
    pub(crate) fn to_text(&self, image_marker: &str) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Parts(parts) => {
                (parts.iter().map(|part| part.text().unwrap_or(image_marker))).collect()
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.iter().all(|part| part.text() == Some("")),
        }
    }

    fn of(mut parts: Vec<Part>) -> Self {
        match parts.as_mut_slice() {
            [] => Self::default(),
            [Part::Text(text)] => Self::Text(take(text)),
            _ => Self::Parts(parts),
        }
    }

    fn into_parts(self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text(text)],
            Self::Parts(parts) => parts,
        }
    }

    /// Its parts, with no two texts side by side.
    fn merged(self) -> Vec<Part> {
        let mut parts = self.into_parts();
        parts.dedup_by(|later, earlier| match (earlier, later) {
            (Part::Text(earlier), Part::Text(later)) => {
                earlier.push_str(later);
                true
            }
            _ => false,
        });
        parts
    }
}
