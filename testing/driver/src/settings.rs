//! Reads the `TEST_DRIVER_*` environment variables, which the crate's documentation lists.

pub fn setting(name: &str) -> Option<usize> {
    std::env::var(format!("TEST_DRIVER_{name}")).ok().map(|value| value.parse().unwrap())
}
