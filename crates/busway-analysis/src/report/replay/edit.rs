//! The changes that a replay can make.

use busway_data::trace::{Activity, HostMemory};

/// The change that a replay makes to one activity.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Edit {
    Keep,
    /// The copy or kernel takes this long.
    Takes(i64),
    /// The call returns after `lead`, and the copy can start then.
    Queued {
        lead: i64,
        duration: i64,
    },
    /// The copy takes this long on its own stream, and the host does not wait for it.
    Overlaps(i64),
    /// The activity is removed, along with the host's work for it.
    Removed,
}

impl Edit {
    /// The delay before a pageable copy is staging, so it disappears when the copy is made faster.
    pub(super) fn keeps_delay(self, activity: &Activity) -> bool {
        let is_pageable = activity.copy().is_some_and(|copy| copy.host == HostMemory::Pageable);
        match self {
            Self::Keep => true,
            Self::Takes(duration) => !is_pageable || duration > activity.duration(),
            Self::Queued { .. } | Self::Overlaps(_) | Self::Removed => false,
        }
    }
}
