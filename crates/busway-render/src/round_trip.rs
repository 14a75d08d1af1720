//! What `busway demo` shows on a GPU.

use busway_data::{
    round_trip::{CopyTimes, RoundTrip},
    stats::{CLEAR_GAIN, Timing},
};

use crate::{
    document::{Document, Render},
    format::{or_blank, with_spread},
};

impl Render for RoundTrip {
    fn document(&self) -> Document {
        let speed_up =
            |times: &CopyTimes| self.plain.total().0 as f64 / times.total().0.max(1) as f64;
        let rate = |copy: Timing| with_spread(or_blank(self.bytes.per(copy.median)), copy);
        let row = |(route, times): (&str, &CopyTimes)| {
            vec![
                route.to_owned(),
                rate(times.up),
                rate(times.down),
                times.total().to_string(),
                format!("{:.1}×", speed_up(times)),
            ]
        };

        let mut document = Document::default();
        let trip = format!("{} to the {} and back", self.bytes, self.gpu);
        let gains = speed_up(&self.engine) >= CLEAR_GAIN;
        document.sentence(if gains {
            format!(
                "busway moved {trip} {:.1}× as fast as plain cudaMemcpy.",
                speed_up(&self.engine)
            )
        } else {
            format!("busway moved {trip} no faster than plain cudaMemcpy.")
        });
        let routes = [
            ("plain cudaMemcpy", &self.plain),
            ("busway", &self.engine),
            ("pinned (the PCIe limit)", &self.pinned),
        ];
        document.table(&["", "H2D", "D2H", "round trip", "speed-up"], routes.map(row));
        document.sentence(format!(
            "Medians of {} round trips, with every byte checked. Except with pinned memory, the device-to-host (D2H) copy goes into a new allocation.",
            self.plain.up.samples
        ));
        if let Some(reason) = &self.engine_bypass {
            document.sentence(format!("busway left copies to the driver: {reason}."));
        }
        if gains {
            document
                .advice("The same for your program, unchanged", "busway run -- python train.py");
        }
        document
    }
}
