//! The whole module, on the platforms where busway cannot use a GPU.

#[pyo3::pymodule]
mod _native {
    #[pyo3::pyfunction]
    fn unsupported_reason() -> String {
        busway_probe::Error::UnsupportedPlatform.to_string()
    }

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
