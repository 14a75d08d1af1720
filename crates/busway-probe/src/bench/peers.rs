//! The multi-GPU cases: peer-to-peer copies, and all GPUs copying at once.

use busway::{
    Direction::{Download, Upload},
    cuda::call,
};
use busway_data::{
    cases::*,
    measurement::{Cause, Key},
};

use super::{
    error::{CaseError, CaseResult, cannot_run},
    fixture::{CopyMethod, CopyOp, Fixture, under_loads},
    latency,
    runner::CaseRunner,
};

const CASES: [&str; 7] =
    [PEER_DIRECT, PEER_BOTH, PEER_HOST, LATENCY_PEER, LATENCY_PEER_HOST, ALL_UP, ALL_DOWN];
/// Pairs grow with the square of the GPUs, so each gets a shorter copy.
const PAIR_SIZE: usize = 64 << 20;

pub fn run(fixtures: &[Fixture<'_>], runner: &CaseRunner<'_>) {
    if let [only] = fixtures {
        return CASES
            .into_iter()
            .for_each(|case| runner.skip(case, Some(only.index), "it needs two GPUs"));
    }
    for fixture in fixtures {
        let others = || fixtures.iter().filter(|other| other.index != fixture.index);
        for (case, direction) in [(ALL_UP, Upload), (ALL_DOWN, Download)] {
            runner.run(Key::new(case, Some(fixture.index)), &[fixture.size], |_| {
                let host_device_copy = |fixture: &Fixture<'_>| {
                    fixture.host_device_copy(
                        CopyMethod::CopyEngine,
                        direction,
                        fixture.pinned()?,
                        0,
                        fixture.size,
                    )
                };
                let loads = others()
                    .map(|other| Ok((other, host_device_copy(other)?)))
                    .collect::<CaseResult<Vec<_>>>()?;
                under_loads(&loads, || fixture.measure(host_device_copy(fixture)?))
            });
        }
        others().for_each(|peer| pair(fixture, peer, runner));
    }
}

fn pair(fixture: &Fixture<'_>, peer: &Fixture<'_>, runner: &CaseRunner<'_>) {
    let key = |case| Key { peer: Some(peer.index), ..Key::new(case, Some(fixture.index)) };
    let size = [fixture.size.min(peer.size).min(PAIR_SIZE)];
    let sending = |from: &Fixture<'_>, to: &Fixture<'_>, buffer, len| -> CaseResult<CopyOp> {
        Ok(CopyOp {
            method: CopyMethod::Peer(**to.context),
            to: to.device(buffer).first(len)?,
            from: from.device(buffer).first(len)?,
        })
    };
    let send = |len| fixture.measure_for(peer, sending(fixture, peer, 0, len)?);
    runner.run(key(PEER_HOST), &size, send);
    runner.run(key(LATENCY_PEER_HOST), &[4], send);

    let access = std::cell::LazyCell::new(|| {
        Ok([PeerAccess::open(fixture, peer)?, PeerAccess::open(peer, fixture)?])
    });
    let with_access = || -> CaseResult { access.as_ref().map(drop).map_err(CaseError::clone) };
    // Once access is advertised and granted, an error is as much a failed copy as wrong bytes are.
    let strictly = |case_error: CaseError| CaseError { cause: Cause::WrongBytes, ..case_error };
    runner.run(key(PEER_DIRECT), &size, |len| {
        with_access().and_then(|()| send(len).map_err(strictly))
    });
    runner.run(key(PEER_BOTH), &size, |len| {
        with_access().and_then(|()| peer.under_load(sending(peer, fixture, 1, len)?, || send(len)))
    });
    runner.run(key(LATENCY_PEER), &[latency::READ], |_| {
        with_access().and_then(|()| latency::measure(fixture, peer, peer.device(0)))
    });
}

/// One GPU's access to another's memory, until dropped.
struct PeerAccess<'a>(&'a Fixture<'a>, &'a Fixture<'a>);

impl<'a> PeerAccess<'a> {
    fn open(fixture: &'a Fixture<'a>, peer: &'a Fixture<'a>) -> CaseResult<Self> {
        if !fixture.context.device()?.can_access(peer.context.device()?)? {
            return cannot_run("these GPUs have no peer access");
        }
        let _current = fixture.context.enter()?;
        // SAFETY: both contexts are alive.
        unsafe { call!(cuCtxEnablePeerAccess(peer.context.as_raw(), 0)) }?;
        Ok(Self(fixture, peer))
    }
}

impl Drop for PeerAccess<'_> {
    fn drop(&mut self) {
        let _current = self.0.context.enter();
        // SAFETY: both contexts are alive, and their streams idle.
        let _ = unsafe { call!(cuCtxDisablePeerAccess(self.1.context.as_raw())) };
    }
}
