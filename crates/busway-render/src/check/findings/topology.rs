//! Remote NUMA nodes and shared uplinks.

use busway_analysis::findings::{SharedPort, TopologyFinding};

use crate::message::Message;

pub fn message(finding: &TopologyFinding) -> Message {
    match finding {
        TopologyFinding::FarNumaNode { near, far } => Message::new(
            format!(
                "Copies reach {} with memory on NUMA node {}, but {} on node {}.",
                near.rate, near.node, far.rate, far.node
            ),
            "A program whose memory is on the remote node gets the lower throughput.",
        )
        .fix(
            "Bind it to the local node",
            format!("numactl --cpunodebind={0} --membind={0} COMMAND", near.node),
        ),
        TopologyFinding::SharedUplink { alone, together, port } => {
            let headline =
                format!("Copies reach {alone} alone, but {together} while the other GPUs copy.");
            let detail = match port {
                Some(SharedPort { address, gpus }) => format!(
                    "{gpus} GPUs share the uplink into {address}. Give jobs that copy at the same time GPUs on different switches."
                ),
                None => {
                    "They share an uplink that is not visible, or the host's memory bandwidth is the limit."
                        .to_owned()
                }
            };
            Message::new(headline, detail).fix("See the topology", "nvidia-smi topo -m")
        }
    }
}
