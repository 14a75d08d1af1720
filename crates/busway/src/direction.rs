//! The two directions of a copy over PCIe.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Host to device (H2D).
    Upload,
    /// Device to host (D2H).
    Download,
}
