//! Prevents false sharing between the replicas of a stage, which one thread allocates side by side.

use super::{Buckets, Context, Needs, Stage, Status};
use crate::flow_offload::Report;
use crate::{Batch, PortSpec, Result};

/// A stage on cache lines of its own. The alignment is two lines, because CPUs fetch them in pairs.
#[repr(align(128))]
pub struct CacheAligned<S>(pub S);

impl<S: Stage> Stage for CacheAligned<S> {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.process(batch, cx);
    }

    fn needs(&self) -> Needs {
        self.0.needs()
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.0.check(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        self.0.start(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.0.timer(cx);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.handed(batch, cx);
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        self.0.offloaded(report, cx);
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        self.0.flows()
    }

    fn remapped(&mut self, cx: &mut Context) {
        self.0.remapped(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        self.0.command(words, cx)
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        self.0.status(status, cx);
    }

    fn stopping(&mut self, cx: &mut Context) -> bool {
        self.0.stopping(cx)
    }

    fn finish(&mut self, cx: &mut Context) {
        self.0.finish(cx);
    }
}
