//! Chooses the proxy for a URL from the environment.
//!
//! ureq's own choice ignores the URL's scheme, and its `NO_PROXY` has no subdomains, ports or
//! networks. A host that is excluded for curl and Python would then get its token sent by proxy.

use std::net::IpAddr;

use ipnet::IpNet;
use url::Url;

use super::environment::variable;

/// Returns the address of the proxy, or `None` for a direct connection.
pub(super) fn for_url(url: &Url) -> Option<String> {
    let mut lists = ["no_proxy", "NO_PROXY"].into_iter().filter_map(variable);
    if lists.any(|list| list.split([',', ' ']).any(|entry| excludes(entry, url))) {
        return None;
    }
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    either_case(&format!("{}_proxy", url.scheme())).or_else(|| either_case("all_proxy"))
}

/// Returns whether one entry of `NO_PROXY` covers `url`.
fn excludes(entry: &str, url: &Url) -> bool {
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let host = normalize(url.host_str().unwrap_or_default());
    let covers = |entry: &str| {
        let entry = normalize(entry);
        match host.parse::<IpAddr>() {
            Ok(address) => {
                entry.parse() == Ok(address)
                    || entry.parse().is_ok_and(|network: IpNet| network.contains(&address))
            }
            Err(_) => host == entry || host.ends_with(&format!(".{entry}")),
        }
    };
    entry == "*" || covers(entry) || entry.strip_suffix(&port).is_some_and(covers)
}

fn normalize(host: &str) -> String {
    host.trim_matches(['*', '.', '[', ']']).to_lowercase()
}
