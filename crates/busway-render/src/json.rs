//! Results as JSON. The names, ids and shapes are a public interface.

use busway_data::{round_trip::RoundTrip, run_summary::RunSummary, traffic::Traffic};
use serde::Serialize;

/// The version of every result's JSON.
const SCHEMA: u32 = 1;

/// The JSON form of a result, which adds the wording to its typed data.
pub trait ToJson {
    fn to_json(&self) -> impl Serialize;
}

/// Makes a value that serialises as an object with these fields, in this order. Unlike `json!` it
/// copies nothing and does not sort the keys.
macro_rules! object {
    ($($(#[$attribute:meta])* $name:ident: $value:expr),* $(,)?) => {{
        #[allow(non_camel_case_types)]
        let object = {
            #[derive(serde::Serialize)]
            struct Object<$($name),*> {
                $($(#[$attribute])* $name: $name),*
            }
            Object { $($name: $value),* }
        };
        object
    }};
}
pub(crate) use object;

/// A result's JSON, with the version of the schema first.
pub fn versioned(result: &impl ToJson) -> impl Serialize {
    object! { schema: SCHEMA, #[serde(flatten)] result: result.to_json() }
}

impl<T: ToJson> ToJson for [T] {
    fn to_json(&self) -> impl Serialize {
        Vec::from_iter(self.iter().map(T::to_json))
    }
}

/// These have no wording to add.
macro_rules! serialised_as_is {
    ($($type:ty),*) => {$(
        impl ToJson for $type {
            fn to_json(&self) -> impl Serialize {
                self
            }
        }
    )*};
}
serialised_as_is!(RoundTrip, RunSummary, Traffic, serde_json::Value);
