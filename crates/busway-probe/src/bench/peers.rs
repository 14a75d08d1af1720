//! The cases of several GPUs: from each to each, and all at once.

use busway::{
    Direction::{Download, Upload},
    cuda::call,
};
use busway_data::{
    cases::*,
    measurement::{Cause, Key},
};

use super::{
    error::{Outcome, Problem, cannot},
    latency,
    log::Log,
    rig::{Move, Mover, Rig, beside_all},
};

const CASES: [&str; 7] =
    [PEER_DIRECT, PEER_BOTH, PEER_HOST, LATENCY_PEER, LATENCY_PEER_HOST, ALL_UP, ALL_DOWN];
/// Pairs grow with the square of the GPUs, so each gets a shorter copy.
const PAIR_SIZE: usize = 64 << 20;

pub fn run(rigs: &[Rig<'_>], log: &Log<'_>) {
    if let [only] = rigs {
        return CASES
            .into_iter()
            .for_each(|case| log.skip(case, Some(only.index), "it needs two GPUs"));
    }
    for rig in rigs {
        let others = || rigs.iter().filter(|other| other.index != rig.index);
        for (case, direction) in [(ALL_UP, Upload), (ALL_DOWN, Download)] {
            log.run(Key::new(case, Some(rig.index)), &[rig.size], |_| {
                let crossing = |rig: &Rig<'_>| {
                    rig.crossing(Mover::CopyEngine, direction, rig.pinned()?, 0, rig.size)
                };
                let loads = others()
                    .map(|other| Ok((other, crossing(other)?)))
                    .collect::<Outcome<Vec<_>>>()?;
                beside_all(&loads, || rig.measure(crossing(rig)?))
            });
        }
        others().for_each(|peer| pair(rig, peer, log));
    }
}

fn pair(rig: &Rig<'_>, peer: &Rig<'_>, log: &Log<'_>) {
    let key = |case| Key { peer: Some(peer.index), ..Key::new(case, Some(rig.index)) };
    let size = [rig.size.min(peer.size).min(PAIR_SIZE)];
    let sending = |from: &Rig<'_>, to: &Rig<'_>, buffer, len| -> Outcome<Move> {
        Ok(Move {
            mover: Mover::Peer(**to.context),
            to: to.device(buffer).first(len)?,
            from: from.device(buffer).first(len)?,
        })
    };
    let send = |len| rig.measure_for(peer, sending(rig, peer, 0, len)?);
    log.run(key(PEER_HOST), &size, send);
    log.run(key(LATENCY_PEER_HOST), &[4], send);

    let access =
        std::cell::LazyCell::new(|| Ok([Access::open(rig, peer)?, Access::open(peer, rig)?]));
    let with_access = || -> Outcome { access.as_ref().map(drop).map_err(Problem::clone) };
    // Once access is advertised and granted, an error is as much a failed copy as wrong bytes are.
    let strictly = |problem: Problem| Problem { cause: Cause::WrongBytes, ..problem };
    log.run(key(PEER_DIRECT), &size, |len| {
        with_access().and_then(|()| send(len).map_err(strictly))
    });
    log.run(key(PEER_BOTH), &size, |len| {
        with_access().and_then(|()| peer.beside(sending(peer, rig, 1, len)?, || send(len)))
    });
    log.run(key(LATENCY_PEER), &[latency::READ], |_| {
        with_access().and_then(|()| latency::measure(rig, peer, peer.device(0)))
    });
}

/// One GPU's access to another's memory, until dropped.
struct Access<'a>(&'a Rig<'a>, &'a Rig<'a>);

impl<'a> Access<'a> {
    fn open(rig: &'a Rig<'a>, peer: &'a Rig<'a>) -> Outcome<Self> {
        if !rig.context.device()?.can_access(peer.context.device()?)? {
            return cannot("these GPUs have no peer access");
        }
        let _current = rig.context.enter()?;
        // SAFETY: both contexts are alive.
        unsafe { call!(cuCtxEnablePeerAccess(peer.context.as_raw(), 0)) }?;
        Ok(Self(rig, peer))
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        let _current = self.0.context.enter();
        // SAFETY: both contexts are alive, and their streams idle.
        let _ = unsafe { call!(cuCtxDisablePeerAccess(self.1.context.as_raw())) };
    }
}
