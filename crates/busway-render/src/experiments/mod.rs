//! What the experiments show: a section for each, and then the advice.

mod advice;
mod jitter;
mod llm;
mod matmul;
mod overlap;

use busway_analysis::experiments::ExperimentResults;
use serde::Serialize;

use crate::{
    bench,
    document::{Document, Render},
    json::{ToJson, object},
    message::Describe,
};

impl Render for ExperimentResults {
    fn document(&self) -> Document {
        let mut document = Document::default();
        let gpu = self.gpu.as_deref().unwrap_or("GPU");
        let answers = [
            self.matmul.as_ref().map(|found| matmul::answer(found, gpu)),
            overlap::answer(&self.overlap),
            self.jitter.as_ref().map(jitter::answer),
            self.llm.as_ref().map(llm::answer),
        ];
        answers.into_iter().flatten().for_each(|answer| document.sentence(answer));
        if document.0.is_empty() {
            document.sentence("No experiment has a result.");
        }
        if let Some(link) = &self.link {
            document.heading("The PCIe link");
            document.0.extend(link.document().0);
        }
        self.matmul.iter().for_each(|found| matmul::sections(found, &mut document));
        overlap::section(&self.overlap, &mut document);
        self.jitter.iter().for_each(|found| jitter::section(found, &mut document));
        self.llm.iter().for_each(|found| llm::sections(found, &mut document));
        bench::failures(&self.failures, &mut document);
        if !self.advice.is_empty() {
            document.heading("What to do on this machine");
        }
        for (index, advice) in self.advice.iter().enumerate() {
            document.sentence(format!("{}. {}", index + 1, advice.describe()));
            advice::command(advice).iter().for_each(|command| document.advice("Try", command));
        }
        document
    }
}

impl ToJson for ExperimentResults {
    fn to_json(&self) -> impl Serialize {
        object! {
            gpu: &self.gpu,
            link: self.link.as_ref().map(ToJson::to_json),
            matmul: &self.matmul,
            overlap: &self.overlap,
            jitter: &self.jitter,
            llm: &self.llm,
            advice: self.advice.to_json(),
            failures: &self.failures,
        }
    }
}
