//! A checked graph in the form that the engine runs: indices in place of names.
//!
//! A *node* is a stage of the graph. An *edge* starts at a port or at an output of a node, and ends
//! at a *destination*, which is a port or an input of a node.

use super::links::{Edge, End};
use super::{Graph, Mapping};
use crate::port::Intake;
use crate::{Error, Needs, Offloads, Replication, Result};

/// Buffers for the frames of one thread that are in rings to other threads.
const RING_BUFFERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Port(usize),
    /// With `handoff`, this is for frames that the stage's own replicas pass to each other.
    Stage {
        node: usize,
        input: usize,
        handoff: bool,
    },
}

/// Somewhere that frames can be sent. Several edges may end at one.
pub struct Destination {
    pub target: Target,
    /// The ports whose frames can get here, which decide its back-pressure policy.
    pub origins: Vec<usize>,
}

pub struct CompiledPort {
    pub name: String,
    /// The edge that leaves the port. A port without one receives nothing.
    pub edge: Option<usize>,
}

pub struct CompiledEdge {
    /// Its two ends, such as `filter.1` and `out`.
    pub names: [String; 2],
    pub from: End,
    pub destination: usize,
    /// The offload state that its destination accepts, if its start may send more than that.
    pub adapts_to: Option<Offloads>,
}

pub struct CompiledNode {
    pub name: String,
    pub kind: String,
    pub needs: Needs,
    pub inputs: usize,
    /// The edge of each output.
    pub edges: Vec<usize>,
    /// The destination of input 0. Those of the other inputs follow it.
    first_input: usize,
    /// The destinations of the frames that are handed off, by the input that their sender was serving.
    pub handoffs: std::ops::Range<usize>,
}

pub struct CompiledGraph {
    pub ports: Vec<CompiledPort>,
    pub nodes: Vec<CompiledNode>,
    pub edges: Vec<CompiledEdge>,
    /// Destination *n* is port *n*. Those of the nodes follow.
    pub destinations: Vec<Destination>,
    /// The nodes in topological order, as far as cycles allow.
    pub order: Vec<usize>,
    is_single_stage: bool,
}

impl CompiledGraph {
    pub(super) fn new(
        graph: &Graph,
        edges: &[Edge],
        needs: impl Iterator<Item = Needs>,
    ) -> Result<Self> {
        let mut compiled = CompiledGraph {
            ports: Vec::new(),
            nodes: Vec::new(),
            edges: Vec::new(),
            destinations: Vec::new(),
            order: Vec::new(),
            is_single_stage: graph.is_single_stage,
        };
        for (port, (name, ..)) in graph.ports.iter().enumerate() {
            let edge = edge_from(edges, End::Port(port));
            compiled.ports.push(CompiledPort { name: name.clone(), edge });
            compiled.add_destination(Target::Port(port));
        }
        for (node, needs) in graph.nodes.iter().zip(needs) {
            let added = compiled.add_node(&node.name, &node.kind, needs, edges);
            added.map_err(|error| graph.locate(&node.span, error))?;
        }
        check_ports(graph, edges)?;
        for &edge in edges {
            compiled.add_edge(graph, edge);
        }
        compiled.order = compiled.topological_order();
        for port in 0..compiled.ports.len() {
            for destination in compiled.reachable_from(port) {
                compiled.destinations[destination].origins.push(port);
            }
        }
        Ok(compiled)
    }

    fn add_destination(&mut self, target: Target) {
        self.destinations.push(Destination { target, origins: Vec::new() });
    }

    fn add_node(&mut self, name: &str, kind: &str, needs: Needs, edges: &[Edge]) -> Result<()> {
        let node = self.nodes.len();
        let inputs = count_ends(node, edges.iter().map(|edge| edge.to));
        let outputs = count_ends(node, edges.iter().map(|edge| edge.from));
        if !self.is_single_stage {
            check_ends(name, &needs, inputs, outputs)?;
        }
        let mut output_edges = Vec::new();
        for output in 0..outputs {
            let Some(edge) = edge_from(edges, End::Stage(node, output)) else {
                return Err(Error::new(format!("`{name}.{output}`"), "no link leaves it")
                    .fix("number the outputs from 0, without a gap"));
            };
            output_edges.push(edge);
        }

        let first_input = self.destinations.len();
        for input in 0..inputs {
            self.add_destination(Target::Stage { node, input, handoff: false });
        }
        let first_handoff = self.destinations.len();
        if needs.handoff {
            // A stage without inputs can still hand off from its timer, which counts as input 0.
            for input in 0..inputs.max(1) {
                self.add_destination(Target::Stage { node, input, handoff: true });
            }
        }
        self.nodes.push(CompiledNode {
            name: name.into(),
            kind: kind.into(),
            needs,
            inputs,
            edges: output_edges,
            first_input,
            handoffs: first_handoff..self.destinations.len(),
        });
        Ok(())
    }

    fn add_edge(&mut self, graph: &Graph, Edge { from, to }: Edge) {
        // A port may receive any offload state, and adapts what it transmits itself.
        let offloads = |end| match end {
            End::Port(_) => Offloads::SuperFrames,
            End::Stage(node, _) => self.nodes[node].needs.offloads,
        };
        let edge = CompiledEdge {
            names: [graph.end_name(from), graph.end_name(to)],
            from,
            destination: match to {
                End::Port(port) => port,
                End::Stage(node, input) => self.nodes[node].first_input + input,
            },
            adapts_to: (offloads(to) < offloads(from)).then_some(offloads(to)),
        };
        self.edges.push(edge);
    }

    #[inline]
    pub fn target_of(&self, edge: usize) -> Target {
        self.destinations[self.edges[edge].destination].target
    }

    /// The destinations that frames from `port` can get to, nearest first.
    fn reachable_from(&self, port: usize) -> Vec<usize> {
        self.reachable_around(port, None)
    }

    /// Like [`reachable_from`](Self::reachable_from), without passing through the node `avoided`.
    fn reachable_around(&self, port: usize, avoided: Option<usize>) -> Vec<usize> {
        let Some(edge) = self.ports[port].edge else { return Vec::new() };
        let mut found = vec![self.edges[edge].destination];
        let mut is_visited = vec![false; self.nodes.len()];
        let mut next = 0;
        while let Some(&destination) = found.get(next) {
            next += 1;
            if let Target::Stage { node, .. } = self.destinations[destination].target
                && !is_visited[node]
                && Some(node) != avoided
            {
                is_visited[node] = true;
                found.extend(
                    self.nodes[node].edges.iter().map(|&edge| self.edges[edge].destination),
                );
                found.extend(self.nodes[node].handoffs.clone());
            }
        }
        found
    }

    /// The port that `edge` leads to, through any stages that are bumps in the wire.
    pub fn port_beyond(&self, mut edge: usize) -> Option<usize> {
        let mut joined_inputs = Vec::new();
        // The bound ends the search in a cycle.
        for _ in 0..=self.edges.len() {
            let (node, input) = match self.target_of(edge) {
                Target::Port(port) => return Some(port),
                Target::Stage { node, input, .. } => (&self.nodes[node], input),
            };
            edge = if node.needs.joins_sides {
                joined_inputs.push(input);
                *node.edges.first()?
            } else if let Some(first) = node.needs.first_parted_output {
                *node.edges.get(first + joined_inputs.pop()?)?
            } else {
                node.edge_opposite(input)?
            };
        }
        None
    }

    /// Refuses an output of `node` that leads to no port.
    pub(super) fn check_leads_to_ports(&self, node: &CompiledNode) -> Result<()> {
        let Some(&edge) = node.edges.iter().find(|&&edge| self.port_beyond(edge).is_none()) else {
            return Ok(());
        };
        let [from, to] = &self.edges[edge].names;
        let cause = format!("behind `{to}` it leads to no single port, so no route would use it");
        Err(Error::new(format!("`{from}`"), cause).fix(
            "put only stages with one way through between it and its port, or give it `routes`",
        ))
    }

    /// The ports with an edge straight to an input.
    pub fn ports_feeding(&self, node: usize, input: usize) -> Vec<usize> {
        let target = Target::Stage { node, input, handoff: false };
        let feeds = |&port: &usize| {
            self.ports[port].edge.is_some_and(|edge| self.target_of(edge) == target)
        };
        (0..self.ports.len()).filter(feeds).collect()
    }

    /// Whether frames from `port` get to `node`, and before that only to stages that may be bypassed.
    pub fn may_bypass_to(&self, port: usize, node: usize) -> bool {
        let mut is_reached = false;
        for destination in self.reachable_around(port, Some(node)) {
            match self.destinations[destination].target {
                Target::Stage { node: other, .. } if other == node => is_reached = true,
                Target::Stage { node: other, .. } if self.nodes[other].needs.may_be_bypassed => {}
                _ => return false,
            }
        }
        is_reached
    }

    /// The ports and stages that send to `destination`.
    pub fn senders(&self, destination: usize) -> Vec<End> {
        if let Target::Stage { node, handoff: true, .. } = self.destinations[destination].target {
            return vec![End::Stage(node, 0)];
        }
        let arriving = self.edges.iter().filter(|edge| edge.destination == destination);
        arriving.map(|edge| edge.from).collect()
    }

    fn topological_order(&self) -> Vec<usize> {
        let sends = |from: usize, to: usize| {
            let ends_at_to = |&edge: &usize| matches!(self.target_of(edge), Target::Stage { node, .. } if node == to);
            from != to && self.nodes[from].edges.iter().any(ends_at_to)
        };
        let mut remaining: Vec<_> = (0..self.nodes.len()).collect();
        let mut order = Vec::new();
        while !remaining.is_empty() {
            let has_no_sender = |&to: &usize| !remaining.iter().any(|&from| sends(from, to));
            // In a cycle every node has a sender, and the one that was named first goes first.
            let next = remaining.iter().position(has_no_sender).unwrap_or(0);
            order.push(remaining.remove(next));
        }
        order
    }

    pub fn find_stage(&self, name: &str) -> Result<usize> {
        super::find_stage(self.nodes.iter().map(|node| node.name.as_str()), name)
    }

    /// An edge by its start, such as `eth0` or `filter.1`, or by both ends, such as `a -> b`.
    pub fn find_edge(&self, text: &str) -> Result<usize> {
        let wanted: Vec<_> = text.split("->").map(str::trim).collect();
        let matches = |&edge: &usize| {
            let mut ends = self.edges[edge].names.iter().zip(&wanted);
            wanted.len() <= 2 && ends.all(|(name, wanted)| self.end_is_called(name, wanted))
        };
        let all = 0..self.edges.len();
        let found: Vec<_> = all.clone().filter(matches).collect();
        let (cause, choices) = match found[..] {
            [only] => return Ok(only),
            [] => ("there is no such edge", all.collect()),
            _ => ("that could be several edges", found),
        };
        let choices: Vec<_> =
            choices.iter().map(|&edge| self.edges[edge].names.join(" -> ")).collect();
        Err(Error::new(format!("`{text}`"), cause)
            .fix(format!("choose from {}", choices.join(", "))))
    }

    /// The user may leave out the number of an input or output, and the colon of a port like `null:`.
    fn end_is_called(&self, name: &str, wanted: &str) -> bool {
        let is_wanted =
            |name: &str| name.eq_ignore_ascii_case(wanted) || name.trim_end_matches(':') == wanted;
        match name.rsplit_once('.') {
            Some((stage, _)) if self.find_stage(stage).is_ok() => {
                is_wanted(name) || is_wanted(stage)
            }
            _ => is_wanted(name),
        }
    }

    /// What the stages together ask of the ports and pools.
    pub fn port_needs(&self) -> Needs {
        let mut all = Needs::new().offloads(Offloads::SuperFrames);
        all.unhurried = !self.nodes.is_empty();
        for CompiledNode { needs, .. } in &self.nodes {
            all.offloads = all.offloads.min(needs.offloads);
            all.held = all.held + needs.held;
            all.segments_super_frames |= needs.segments_super_frames;
            all.small_packets |= needs.small_packets;
            all.timestamps |= needs.timestamps;
            all.flow_offload |= needs.flow_offload;
            all.never_waits |= needs.never_waits;
            all.unhurried &= needs.unhurried;
        }
        if self.is_single_stage && matches!(self.nodes[0].needs.replication, Replication::Never) {
            all.replication = Replication::Never;
        }
        for port in 0..self.ports.len() {
            all = all.intake_on(port, self.intake(port));
        }
        all
    }

    /// How many buffers each pool needs for frames that are in rings to other threads.
    pub fn ring_buffers(&self, mappings: &[Mapping]) -> usize {
        let stays_on_its_thread = self.is_single_stage
            && !self.nodes[0].needs.crosses_slices()
            && mappings == [Mapping::new()];
        if stays_on_its_thread { 0 } else { RING_BUFFERS }
    }

    /// Whether frames from `port` get to an input only after they have left the same stage. Such an
    /// input is for the other direction, as the inside of a NAT is for its outside port.
    fn is_way_back(&self, port: usize, destination: usize) -> bool {
        let Target::Stage { node, .. } = self.destinations[destination].target else {
            return false;
        };
        self.nodes[node].inputs > 1
            && !self.reachable_around(port, Some(node)).contains(&destination)
    }

    /// The first stage says what is taken from a port, and those behind it add their claims.
    fn intake(&self, port: usize) -> Intake {
        let mut destinations = self.reachable_from(port);
        if self.is_single_stage {
            destinations.truncate(1);
        }
        destinations.retain(|&destination| !self.is_way_back(port, destination));
        let intake_of = |destination: usize| match self.destinations[destination].target {
            Target::Stage { handoff: true, .. } => None,
            Target::Stage { node, input, .. } => {
                let CompiledNode { needs, edges, .. } = &self.nodes[node];
                let port_of = |output: usize| self.port_beyond(*edges.get(output)?);
                Some(needs.intake_of(input).clone().renumbered(port_of))
            }
            Target::Port(_) => Some(Intake::transit()),
        };
        let intakes = destinations.into_iter().filter_map(intake_of);
        let intake = intakes.reduce(Intake::with_claims_of).unwrap_or(Intake::nothing());
        if self.drops_tagged_frames(port) { intake.untagged() } else { intake }
    }

    /// Whether every way from `port` ends at a stage that leaves VLAN-tagged frames to the host.
    fn drops_tagged_frames(&self, port: usize) -> bool {
        // Each edge comes with the input by which its frames were joined, if they were.
        let mut ways: Vec<_> = self.ports[port].edge.iter().map(|&edge| (edge, None)).collect();
        let mut is_dropped = false;
        let mut next = 0;
        while let Some(&(edge, joined_input)) = ways.get(next) {
            next += 1;
            let Target::Stage { node, input, .. } = self.target_of(edge) else { return false };
            let CompiledNode { needs, edges, .. } = &self.nodes[node];
            let intake = needs.intake_of(input);
            if intake.is_untagged() {
                is_dropped = true;
                continue;
            }
            if edges.is_empty() && intake.receives() {
                return false;
            }
            let parted_output = needs.first_parted_output.zip(joined_input).map(|(a, b)| a + b);
            let joined_input = if needs.joins_sides { Some(input) } else { joined_input };
            let only_edge = match parted_output {
                Some(output) => edges.get(output).copied(),
                None if needs.joins_sides => None,
                None => self.nodes[node].edge_opposite(input),
            };
            for &edge in edges.iter().filter(|&&edge| only_edge.is_none_or(|only| only == edge)) {
                if !ways.contains(&(edge, joined_input)) {
                    ways.push((edge, joined_input));
                }
            }
        }
        is_dropped
    }
}

impl CompiledNode {
    /// The edge by which frames from `input` leave, if the stage is a bump in the wire.
    fn edge_opposite(&self, input: usize) -> Option<usize> {
        if let [only] = self.edges[..] {
            return Some(only);
        }
        let is_two_sided = self.needs.is_bump || (self.inputs == 2 && self.edges.len() == 2);
        if is_two_sided && input < 2 && self.edges.len() >= 2 {
            Some(self.edges[input ^ 1])
        } else {
            None
        }
    }
}

fn edge_from(edges: &[Edge], start: End) -> Option<usize> {
    edges.iter().position(|edge| edge.from == start)
}

/// How many inputs or outputs `node` has, going by the highest number among `ends`.
fn count_ends(node: usize, ends: impl Iterator<Item = End>) -> usize {
    let count = |end| match end {
        End::Stage(stage, number) if stage == node => number + 1,
        _ => 0,
    };
    ends.map(count).max().unwrap_or(0)
}

fn unlinked(name: &str) -> Error {
    Error::new(format!("`{name}`"), "no link names it").fix("link it, or take it out")
}

fn check_ports(graph: &Graph, edges: &[Edge]) -> Result<()> {
    for (port, (name, spec, span)) in graph.ports.iter().enumerate() {
        let end = End::Port(port);
        if !edges.iter().any(|edge| edge.from == end || edge.to == end) {
            return Err(graph.locate(span, unlinked(name)));
        }
        if spec.hub().is_some() && edge_from(edges, end).is_none() {
            let error = Error::new(spec, "it is shared, but no link leaves it")
                .fix("add one for the frames that no program takes");
            return Err(graph.locate(span, error));
        }
    }
    Ok(())
}

fn check_ends(name: &str, needs: &Needs, inputs: usize, outputs: usize) -> Result<()> {
    if inputs + outputs == 0 {
        return Err(unlinked(name));
    }
    for (allowed, count, noun) in
        [(&needs.inputs, inputs, "input"), (&needs.outputs, outputs, "output")]
    {
        let Some(allowed) = allowed else { continue };
        if allowed.contains(&count) {
            continue;
        }
        let wanted = match (allowed.start(), allowed.end()) {
            (min, max) if min == max => min.to_string(),
            (min, &usize::MAX) => format!("{min} or more"),
            (min, max) => format!("{min} to {max}"),
        };
        let plural = if count == 1 { "" } else { "s" };
        let cause = format!("the links give it {count} {noun}{plural}");
        return Err(Error::new(format!("`{name}`"), cause).fix(format!("give it {wanted}")));
    }
    Ok(())
}
