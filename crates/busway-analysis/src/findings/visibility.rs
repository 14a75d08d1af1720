//! What the input does not show, and whether that leaves the verdict open.

use super::context::Context;
use crate::Verdict;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VisibilityFinding {
    pub hidden: Hidden,
    /// Whether other evidence decides the verdict, which makes this only a note.
    pub is_decided: bool,
}

/// Why the path from the GPU to the CPU is not fully known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hidden {
    VirtualMachine {
        has_rate: bool,
    },
    /// lspci ran without root.
    AccessDenied,
    /// The user described a card but no slot.
    SlotNotGiven,
    PartialPath,
    NoLink,
}

impl VisibilityFinding {
    pub(super) fn classify(&self) -> (&'static str, Verdict) {
        let id = if self.hidden == Hidden::AccessDenied { "needs-root" } else { "hidden-path" };
        (id, if self.is_decided { Verdict::Healthy } else { Verdict::CannotTell })
    }
}

pub fn find(context: &Context<'_>, has_problem: bool) -> Option<VisibilityFinding> {
    let (gpu, path, host) = (context.gpu, context.path, &context.machine.host);
    let is_path_irrelevant = gpu.shares_host_memory
        || context.is_figure_of_device_memory()
        || (context.figure.is_some() && context.link.is_none());
    if path.ceiling.is_some() || is_path_irrelevant {
        return None;
    }
    let has_rate =
        context.link.is_some() && (context.pinned_rate().is_some() || context.figure.is_some());
    // The driver's maximum speed includes the slot's limit, and a full-width link lost no lanes.
    let is_confirmed_by_driver = !host.is_virtual
        && gpu
            .driver_view
            .and_then(|view| view.best.zip(view.state))
            .is_some_and(|(best, state)| state.width() >= best.width());
    let hidden = if host.is_virtual {
        Hidden::VirtualMachine { has_rate }
    } else if gpu.path.iter().any(|port| port.was_denied) {
        Hidden::AccessDenied
    } else if gpu.address.is_none() {
        Hidden::SlotNotGiven
    } else if path.card.is_some() {
        Hidden::PartialPath
    } else {
        Hidden::NoLink
    };
    Some(VisibilityFinding {
        hidden,
        is_decided: has_problem || has_rate || is_confirmed_by_driver,
    })
}
