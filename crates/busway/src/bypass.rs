//! Why a copy was left to the driver.

use busway_host::faults::Refusal;

/// Defines an enum of reasons, each with an id and a description for the summary.
macro_rules! reasons {
    ($(#[$doc:meta])* $name:ident: $($variant:ident $id:literal $text:literal,)*) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = $text] $variant,)*
        }

        impl $name {
            /// Every reason, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A stable name for scripts.
            pub fn id(self) -> &'static str {
                match self { $(Self::$variant => $id,)* }
            }

            /// The reason in a few words.
            pub fn describe(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

reasons! {
    /// Why a copy was left to the driver.
    Bypass:
    Small "small" "too small to gain",
    Pinned "pinned" "already in pinned memory",
    PartlyPinned "partly-pinned" "partly in pinned memory",
    Managed "managed" "in managed memory",
    SameSide "same-side" "not between host and GPU",
    BadRange "bad-range" "outside a readable and writable allocation",
    OtherContext "other-context" "memory or stream of another GPU or context",
    Capture "capture" "during graph capture",
    GreenContext "green-context" "in a green context",
    SharedMemory "shared-memory" "the GPU shares the host's memory",
    OneCore "one-core" "only one core to copy with",
    StreamBusy "stream-busy" "the stream was busy, and the driver might not wait for it",
    StreamStalled "stream-stalled" "the stream stayed busy for longer than busway waits",
    EngineBusy "engine-busy" "every staging ring was in use",
    Strided "strided" "2D or 3D, in a layout that busway does not stage",
    Batch "batch" "in a mixed or asynchronous batch",
    ForkedChild "forked-child" "in a forked child",
    Failure "failure" "a driver call or an allocation failed",
}

impl From<busway_cuda::Error> for Bypass {
    fn from(_: busway_cuda::Error) -> Self {
        Self::Failure
    }
}

impl From<Refusal> for Bypass {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::WouldFault => Self::BadRange,
            Refusal::TooCostly => Self::Small,
            Refusal::Unknown => Self::Failure,
        }
    }
}
