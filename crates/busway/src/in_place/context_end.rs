//! Forgets the pinned files of a context that has ended.

use std::sync::{MutexGuard, RwLockReadGuard};

use super::{pinned_file::PinnedFile, release::postpone, sources::Sources};

/// Keeps busway away from every pinned file during a call that may end a context. Uploads in other
/// contexts are staged meanwhile.
pub struct ContextEnd {
    sources: Option<MutexGuard<'static, Sources>>,
    _postponed: Option<RwLockReadGuard<'static, ()>>,
}

impl ContextEnd {
    pub fn begin() -> Self {
        let _postponed = postpone();
        Self { sources: _postponed.is_some().then(Sources::lock), _postponed }
    }

    /// Forgets whatever was pinned in a context that has ended.
    pub fn finish(mut self) {
        let Some(sources) = &mut self.sources else { return };
        for source in &mut sources.list {
            source.pinned.take_if(|pinned| !pinned.has_context());
        }
        sources.retired.retain_mut(PinnedFile::has_context);
    }
}
