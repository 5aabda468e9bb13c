//! Panics in host callbacks, until a wait reports them.

use parking_lot::Mutex;

use crate::backend::StreamKey;
use crate::error::{Error, Result};

/// Each stream's first.
#[derive(Default)]
pub(crate) struct CallbackPanics(Mutex<Vec<(StreamKey, Error)>>);

impl CallbackPanics {
    pub(crate) fn note(&self, key: StreamKey, stream: String, message: String) {
        let mut panics = self.0.lock();
        if panics.iter().all(|(known, _)| *known != key) {
            panics.push((key, Error::CallbackPanicked { stream, message }));
        }
    }

    /// Takes one panic of a stream that was waited for.
    pub(crate) fn report(&self, waited_for: impl Fn(StreamKey) -> bool) -> Result<()> {
        let mut panics = self.0.lock();
        let position = panics.iter().position(|&(key, _)| waited_for(key));
        position.map_or(Ok(()), |position| Err(panics.remove(position).1))
    }
}
