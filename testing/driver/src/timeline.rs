//! The thread behind a stream.

use std::{
    mem, ptr,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

pub type Work = Arc<dyn Fn() + Send + Sync>;

/// Set when a piece of work has run.
#[derive(Clone)]
pub struct Done(Arc<OnceLock<Instant>>);

impl Done {
    pub fn already() -> Self {
        Self(Arc::new(OnceLock::from(Instant::now())))
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get().copied()
    }

    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) {
        self.0.wait();
    }
}

pub struct Timeline {
    queue: mpsc::Sender<(Vec<Done>, Work, Done)>,
    pub last: Done,
}

impl Timeline {
    pub fn new(seed: u64) -> Self {
        let (queue, items) = mpsc::channel::<(Vec<Done>, Work, Done)>();
        thread::spawn(move || {
            // SAFETY: the set is a local.
            unsafe {
                let mut all = mem::zeroed();
                libc::sigfillset(&mut all);
                libc::sigdelset(&mut all, libc::SIGSEGV);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
            }
            let mut random = fastrand::Rng::with_seed(seed);
            for (after, work, done) in items {
                after.iter().for_each(Done::wait);
                // Now and then long enough for the host to get a whole ring ahead.
                match random.u8(..64) {
                    0 => thread::sleep(Duration::from_millis(8)),
                    1..16 => thread::sleep(Duration::from_micros(random.u64(..300))),
                    _ => {}
                }
                work();
                done.0.get_or_init(Instant::now);
            }
        });
        Self { queue, last: Done::already() }
    }

    pub fn push(&mut self, after: Vec<Done>, work: Work) -> Done {
        self.last = Done(Arc::default());
        self.queue.send((after, work, self.last.clone())).unwrap();
        self.last.clone()
    }
}

pub fn sleep_while(condition: impl Fn() -> bool) {
    while condition() {
        thread::sleep(Duration::from_micros(200));
    }
}
