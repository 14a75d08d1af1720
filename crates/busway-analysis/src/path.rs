//! A GPU's path to the CPU, hop by hop, and the best link that it allows.

use busway_data::{
    Link, hardware,
    machine::{Gpu, Host, Port},
};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum HopKind {
    /// The link from a switch inside an AMD or Intel card to its GPU. Its speed and width are
    /// nominal.
    OnCard,
    /// The link from the card to its slot.
    Slot,
    /// The link from a switch or a chipset towards the CPU.
    Uplink,
    /// A Thunderbolt or USB4 tunnel. Its speed and width are nominal.
    Tunnel,
}

/// One link, between a port and the device below it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Hop {
    pub kind: HopKind,
    pub port: Port,
    pub device: Port,
    /// The best link that both ends support.
    pub best: Option<Link>,
    pub state: Option<Link>,
    pub is_narrowest: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Path {
    /// The hops are ordered from the GPU towards the CPU.
    pub hops: Vec<Hop>,
    /// The best link that the card supports.
    pub card: Option<Link>,
    /// The best link that the whole path can train to. `None` if any of it is hidden.
    pub ceiling: Option<Link>,
    /// The narrowest link that the visible part allows.
    pub best_seen: Option<Link>,
    /// The narrowest link as it was trained when read.
    pub state: Option<Link>,
}

impl Hop {
    fn between(port: &Port, device: &Port) -> Self {
        Self {
            kind: HopKind::Uplink,
            best: port.capability.zip(device.capability).map(|(port, device)| port.with(device)),
            state: device.state.or(port.state),
            port: port.clone(),
            device: device.clone(),
            is_narrowest: false,
        }
    }

    pub fn is_physical(&self) -> bool {
        matches!(self.kind, HopKind::Slot | HopKind::Uplink)
    }
}

fn narrowest(links: impl IntoIterator<Item = Link>) -> Option<Link> {
    // On a tie the hop nearest the GPU wins.
    links
        .into_iter()
        .reduce(|least, link| if link.rate().0 < 0.999 * least.rate().0 { link } else { least })
}

impl Path {
    pub fn of(gpu: &Gpu, host: &Host) -> Self {
        // A virtual machine's bridges report made-up links, so only the GPU's own port is used.
        let ports =
            if host.is_virtual { &gpu.path[gpu.path.len().saturating_sub(1)..] } else { &gpu.path };
        let view = gpu.driver_view.unwrap_or_default();
        let mut hops: Vec<_> =
            ports.rchunks_exact(2).map(|ends| Hop::between(&ends[0], &ends[1])).collect();
        // Without its card's switch, an Intel Arc shows no real link at all.
        if ports.len() < 3 && ports.last().is_some_and(has_nominal_link) {
            hops.clear();
        }
        let slot = usize::from(has_own_switch(ports));
        for (index, hop) in hops.iter_mut().enumerate() {
            let is_nominal = hop.best.is_some_and(|best| best.generation() == 1);
            hop.kind = match index {
                _ if index < slot => HopKind::OnCard,
                _ if index == slot => HopKind::Slot,
                _ if is_nominal && (hop.port.is_external || hop.device.is_external) => {
                    HopKind::Tunnel
                }
                _ => HopKind::Uplink,
            };
        }
        // In a bug report, only the driver's reading was taken together with the GPU's utilisation.
        if let Some(slot) = hops.get_mut(slot) {
            slot.state = view.state.or(slot.state);
        }

        let card_port = ports.len().checked_sub(1 + 2 * slot).map(|index| &ports[index]);
        let card_port = card_port.filter(|port| !has_nominal_link(port));
        let by_name = || hardware::card(gpu.name.as_deref()?).map(|card| card.1);
        let card = card_port.and_then(|port| port.capability).or_else(by_name).or(view.best);
        let card = card.and_then(|card| {
            Link::new(view.card_generation.unwrap_or(card.generation()), card.width())
        });

        let physical = || hops.iter().filter(|hop| hop.is_physical());
        let is_whole = ports.len() % 2 == 0 && ports.first().is_some_and(|top| top.is_root);
        let best_of_hops = narrowest(physical().filter_map(|hop| hop.best));
        let ceiling = best_of_hops.filter(|_| is_whole && physical().all(|hop| hop.best.is_some()));
        let own_state = view.state.or(card_port.and_then(|port| port.state));
        let state = narrowest(own_state.into_iter().chain(physical().filter_map(|hop| hop.state)));
        if let Some(hop) = hops
            .iter_mut()
            .find(|hop| hop.is_physical() && hop.best.is_some() && hop.best == best_of_hops)
        {
            hop.is_narrowest = true;
        }
        Self { card, ceiling, best_seen: best_of_hops.or(view.best).or(card), state, hops }
    }

    pub fn has_tunnel(&self) -> bool {
        self.hops.iter().any(|hop| hop.kind == HopKind::Tunnel)
    }

    pub fn slot(&self) -> Option<&Hop> {
        self.hops.iter().find(|hop| hop.kind == HopKind::Slot && hop.best.is_some())
    }

    /// The link that limits copies: its trained state if that was read under load, or else its
    /// best.
    pub fn effective_link(&self, gpu: &Gpu) -> Option<Link> {
        self.state.filter(|_| gpu.load.is_loaded()).or(self.best_seen)
    }
}

/// An Intel Arc GPU always reports Gen1 x1, whatever its card's link is.
fn has_nominal_link(port: &Port) -> bool {
    port.vendor == Some(Port::INTEL)
        && port.capability.is_some()
        && port.capability == Link::new(1, 1)
}

/// AMD and Intel cards contain their own PCIe switch, whose upstream port has the physical link.
fn has_own_switch(ports: &[Port]) -> bool {
    matches!(ports, [.., upper, lower, gpu]
        if matches!(gpu.vendor, Some(Port::AMD | Port::INTEL))
            && [upper, lower].iter().all(|port| port.vendor == gpu.vendor && !port.is_root))
}
