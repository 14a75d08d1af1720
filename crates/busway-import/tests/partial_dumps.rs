//! Dumps that were cut short or joined: no GPU and no machine may go missing unnoticed.

use busway_data::machine::{Gpu, Machine};
use busway_import::{Error, read_machine, read_machines};
use fastrand::Rng;

/// A made-up machine, whose GPUs are on these buses and have this many lanes.
struct Node {
    buses: Vec<u8>,
    lanes: u8,
    model: &'static str,
}

impl Node {
    fn new(buses: &[u8], lanes: u8) -> Self {
        Self { buses: buses.to_vec(), lanes, model: "RTX 4090" }
    }

    fn lspci(&self) -> String {
        let entry = |first: String, bus: String, kind: &str| {
            format!(
                "{first}
\tControl: I/O+ Mem+ BusMaster+
{bus}\tCapabilities: [40] Express (v2) {kind}, MSI 00
\t\tLnkCap:\tPort #0, Speed 16GT/s, Width x16, ASPM L1
\t\t\tClockPM- Surprise- LLActRep+ BwNot+
\t\tLnkSta:\tSpeed 16GT/s, Width x{}
\t\t\tTrErr- Train- SlotClk+ DLActive+ BWMgmt-
\t\tLnkSta2: Current De-emphasis Level: -6dB
\tKernel driver in use: some

",
                self.lanes
            )
        };
        let port = |bus: &u8| {
            let first = format!("00:{bus:02x}.0 PCI bridge: Intel Corporation Device 460d");
            entry(
                first,
                format!("\tBus: primary=00, secondary={bus:02x}, subordinate={bus:02x}\n"),
                "Root Port (Slot+)",
            )
        };
        let gpu = |bus: &u8| {
            let first = format!(
                "{bus:02x}:00.0 3D controller: NVIDIA Corporation AD102 [GeForce {}]",
                self.model
            );
            entry(first, String::new(), "Endpoint")
        };
        let host = "00:00.0 Host bridge: Intel Corporation Device 4668\n\tControl: I/O- Mem+\n\n";
        let entries = self.buses.iter().map(port).chain(self.buses.iter().map(gpu));
        entries.fold(host.to_owned(), |dump, entry| dump + &entry)
    }

    fn smi(&self) -> String {
        let gpu = |bus: &u8| {
            format!(
                "GPU 00000000:{bus:02X}:00.0
    Product Name : NVIDIA GeForce {}
    VBIOS Version : 95.02
    PCI
        GPU Link Info
            PCIe Generation
                Max : 4
                Current : 4
            Link Width
                Max : 16x
                Current : {}x
    Performance State : P0
    Utilization
        GPU : 97 %
    Processes : None

",
                self.model, self.lanes
            )
        };
        let header = format!(
            "\n====NVSMI LOG====\n\nDriver Version : 580.95\nAttached GPUs : {}\n",
            self.buses.len()
        );
        self.buses.iter().map(gpu).fold(header, |dump, gpu| dump + &gpu)
    }

    fn saved(&self) -> String {
        serde_json::to_string_pretty(&read(&self.smi()).saved()).unwrap() + "\n"
    }

    fn bug_report(&self) -> String {
        let lspci = self.lspci();
        let brief: String =
            lspci.split_inclusive('\n').filter(|line| !line.starts_with('\t')).collect();
        format!(
            "Start of NVIDIA bug report log file.\n{brief}{lspci}{}\n====NVSMI LOG====\nHIC Info : N/A\n\
             End of NVIDIA bug report log file.\n",
            self.smi()
        )
    }
}

const FORMS: [fn(&Node) -> String; 4] = [Node::lspci, Node::smi, Node::saved, Node::bug_report];

fn read(text: &str) -> Machine {
    read_machine(text.as_bytes()).unwrap()
}

/// The machine, if it is read as the only one and as whole.
fn whole(text: &str) -> Option<Machine> {
    read_machine(text.as_bytes()).ok().filter(|machine| machine.omissions().next().is_none())
}

fn lanes(gpu: &Gpu) -> u8 {
    let by_driver = gpu.driver_view.and_then(|view| view.state);
    by_driver.or_else(|| gpu.path.last()?.state).unwrap().width()
}

#[test]
fn a_dump_that_is_cut_anywhere_is_known_to_be_or_has_lost_nothing() {
    for form in FORMS {
        let dump = form(&Node::new(&[1, 2, 3], 8));
        let all = whole(&dump).unwrap();
        // What comes before the first device or count, and after the last GPU's last key, says nothing.
        let first = ["Start of", "00:00.0", "Attached", "{"]
            .iter()
            .filter_map(|key| dump.find(key))
            .min()
            .unwrap();
        let last = ["End of", "LnkSta2", "Processes", "\n}"]
            .iter()
            .filter_map(|key| dump.rfind(key))
            .max()
            .unwrap();
        for at in 0..dump.len() {
            for (part, has_lost) in [(&dump[..at], at <= last), (&dump[at..], at > first)] {
                let gpus = whole(part).map(|machine| machine.gpus);
                assert!(gpus.is_none_or(|gpus| !has_lost && gpus == all.gpus), "{part}");
            }
        }
    }
}

#[test]
fn joined_dumps_keep_every_machine_and_gpu() {
    let mut random = Rng::with_seed(17);
    for _ in 0..500 {
        let (mut text, mut expected) = (String::new(), Vec::new());
        for lanes in &[16, 8, 4, 2][..random.usize(2..=4)] {
            let node =
                Node::new(random.choice([&[1][..], &[1, 2], &[2, 3], &[7, 8, 9]]).unwrap(), *lanes);
            text.insert_str(
                if random.bool() { 0 } else { text.len() },
                &random.choice(FORMS).unwrap()(&node),
            );
            expected.push(vec![*lanes; node.buses.len()]);
        }
        let machines = read_machines(text.as_bytes()).unwrap();
        let mut found: Vec<_> =
            machines.iter().map(|machine| Vec::from_iter(machine.gpus.iter().map(lanes))).collect();
        found.sort_by(|a, b| b.cmp(a));
        assert_eq!(found, expected, "{text}");
        assert!(matches!(read_machine(text.as_bytes()), Err(Error::Several(_))));
    }
}

#[test]
fn a_piece_of_a_dump_does_not_hide_beside_a_whole_one() {
    let mut random = Rng::with_seed(18);
    for _ in 0..2000 {
        let good = random.choice(FORMS).unwrap()(&Node::new(&[1, 2], 16));
        let bad = random.choice(FORMS).unwrap()(&Node::new(&[1, 2], 4));
        let lines: Vec<_> = bad.split_inclusive('\n').collect();
        let (head, tail) = lines.split_at(random.usize(8..lines.len() - 8));
        let piece = if random.bool() { head } else { tail }.concat();
        let text = if random.bool() { good + &piece } else { piece + &good };
        assert!(whole(&text).is_none(), "{text}");
    }
}

#[test]
fn a_whole_listing_takes_no_device_of_another_machine() {
    let (node, other) = (Node::new(&[1], 16).lspci(), Node::new(&[7], 4).lspci());
    let one_device = &other[other.find("07:00.0").unwrap()..];
    for text in
        [format!("{one_device}{node}"), format!("{one_device}{}", Node::new(&[1], 16).smi())]
    {
        assert_eq!(read_machines(text.as_bytes()).unwrap().len(), 2);
    }
}

#[test]
fn both_tools_dumps_are_one_machine_only_if_they_agree() {
    let node = Node::new(&[1, 2], 16);
    for text in [node.lspci() + &node.smi(), node.smi() + &node.lspci()] {
        assert_eq!(whole(&text), Some(read(&node.bug_report())));
    }
    let other_model = Node { model: "RTX 3090", ..Node::new(&[1, 2], 16) };
    assert_eq!(read_machines((node.lspci() + &other_model.smi()).as_bytes()).unwrap().len(), 2);
}

#[test]
fn a_node_whose_output_cannot_be_read_does_not_hide_beside_a_whole_one() {
    let (good, bad) = (Node::new(&[1, 2], 16), Node::new(&[1, 2], 4));
    let prefixed = |text: String| text.lines().map(|line| format!("node2: {line}\n")).collect();
    for unread in [
        "Failed to initialize NVML: Driver/library version mismatch\n".to_owned(),
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n".into(),
        "No devices were found\n".into(),
        "index, pcie.link.width.current\n0, 4\n".into(),
        prefixed(bad.lspci()),
        prefixed(bad.smi()),
    ] {
        for good in [good.lspci(), good.smi()] {
            assert!(whole(&format!("{good}{unread}")).is_none(), "{unread}");
            assert!(whole(&format!("{unread}{good}")).is_none(), "{unread}");
        }
    }
}

#[test]
fn a_dump_that_stops_between_root_buses_lacks_the_first_iommu_groups() {
    let root_bus = |bus: &str, group: usize| {
        format!(
            "{bus}:00.0 Host bridge [0600]: Advanced Micro Devices, Inc. [AMD] Device [1022:1480]
\tControl: I/O- Mem- BusMaster-\n\tIOMMU group: {group}\n\n"
        )
    };
    let node = Node::new(&[1], 16).lspci();
    let start = root_bus("00", 12) + &node[node.find("\n00:01").unwrap() + 1..];
    assert!(read(&start).omissions().any(|found| found.contains("IOMMU groups 0 to 11")));
    assert!(whole(&(start + &root_bus("40", 0))).is_some());
}

#[test]
fn a_gpu_that_the_driver_has_lost_is_an_omission() {
    let (node, rest) = (Node::new(&[1, 2], 16), Node::new(&[1], 16));
    for (text, reason) in [
        (node.lspci() + &rest.smi(), "does not list the GPU at 0000:02:00.0"),
        (
            rest.smi()
                + "Unable to determine the device handle for GPU1: 0000:02:00.0: Unknown Error",
            "could not reach",
        ),
        (rest.lspci() + "NVRM: GPU 0000:02:00.0: GPU has fallen off the bus.", "fell off"),
    ] {
        assert!(read(&text).omissions().any(|found| found.contains(reason)), "{text}");
    }
}

#[test]
fn files_in_different_encodings_are_not_read_in_part() {
    let plain = Node::new(&[1], 16).smi().into_bytes();
    let wide = format!("\u{feff}{}", Node::new(&[1], 4).smi());
    let wide: Vec<_> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let gzipped = vec![0x1f, 0x8b, 8, 0];
    for [first, second] in [[&plain, &wide], [&wide, &plain], [&plain, &gzipped]] {
        let joined = [&first[..], second].concat();
        assert!(matches!(read_machines(&joined[..]), Err(Error::MixedEncodings)));
    }
}
