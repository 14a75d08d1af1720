//! The wording of each finding about a link. The files mirror those in `busway_analysis::findings`.

mod commands;
mod design_limits;
mod errors;
mod figure;
mod platform;
mod rate;
mod topology;
mod training;
mod visibility;

use busway_analysis::findings::Finding;

use crate::message::Message;

pub fn message(finding: &Finding) -> Message {
    match finding {
        Finding::Error(finding) => errors::message(finding),
        Finding::Training(finding) => training::message(finding),
        Finding::DesignLimit(finding) => design_limits::message(finding),
        Finding::Topology(finding) => topology::message(finding),
        Finding::Rate(finding) => rate::message(finding),
        Finding::Figure(finding) => figure::message(finding),
        Finding::Platform(finding) => platform::message(finding),
        Finding::Visibility(finding) => visibility::message(finding),
    }
}
