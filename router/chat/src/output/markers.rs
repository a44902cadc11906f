//! Finding markers in text that arrives a character at a time.

/// Holds back the text that may still become a marker, so never more than the longest of them.
#[derive(Clone, Debug, Default)]
pub(super) struct MarkerScan {
    held: String,
}

impl MarkerScan {
    /// Gives `release` the characters that are now known to be text, and returns the marker that
    /// `c` completes.
    pub(super) fn feed(
        &mut self,
        c: char,
        markers: &[&'static str],
        mut release: impl FnMut(char),
    ) -> Option<&'static str> {
        let first_byte = c.encode_utf8(&mut [0; 4]).bytes().next();
        let may_start = |marker: &&str| marker.bytes().next() == first_byte;
        if self.held.is_empty() && !markers.iter().any(may_start) {
            release(c);
            return None;
        }
        self.held.push(c);
        while !markers.iter().any(|marker| marker.starts_with(&self.held)) {
            release(self.held.chars().next()?);
            self.held.remove(0);
        }
        let found = markers.iter().find(|marker| **marker == self.held)?;
        self.held.clear();
        Some(found)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn take(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
