//! Drawing a graph with Graphviz.

use super::links::End;
use super::{Built, Target};
use crate::base::text::printable_name;

fn label(lines: &[&str]) -> String {
    let escape = |line| printable_name(line).replace('\\', "\\\\").replace('"', "\\\"");
    let escaped = lines.iter().map(escape);
    format!("label=\"{}\"", escaped.collect::<Vec<_>>().join("\\n"))
}

pub fn draw(Built { graph, specs, mappings, .. }: &Built) -> String {
    let mut lines = vec!["rankdir=LR".to_owned()];
    for (index, (port, spec)) in graph.ports.iter().zip(specs).enumerate() {
        lines.push(format!(
            "port{index} [shape=ellipse, {}]",
            label(&[&port.name, &spec.to_string()])
        ));
    }
    for (index, (node, mapping)) in graph.nodes.iter().zip(mappings).enumerate() {
        let label = label(&[&node.name, &node.kind, &mapping.to_string()]);
        lines.push(format!("stage{index} [shape=box, {label}]"));
    }
    for edge in &graph.edges {
        let mut numbers = Vec::new();
        let from = match edge.from {
            End::Port(port) => format!("port{port}"),
            End::Stage(node, output) => {
                if graph.nodes[node].edges.len() > 1 {
                    numbers.push(format!("taillabel={output}"));
                }
                format!("stage{node}")
            }
        };
        let to = match graph.destinations[edge.destination].target {
            Target::Port(port) => format!("port{port}"),
            Target::Stage { node, input, .. } => {
                if graph.nodes[node].inputs > 1 {
                    numbers.push(format!("headlabel={input}"));
                }
                format!("stage{node}")
            }
        };
        lines.push(format!("{from} -> {to} [{}]", numbers.join(", ")).replace(" []", ""));
    }
    format!("digraph netslice {{\n  {};\n}}\n", lines.join(";\n  "))
}
