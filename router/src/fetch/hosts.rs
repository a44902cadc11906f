//! `--allowed-media-domains`: where images may be fetched from.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use url::{Host, Url};

/// What IANA's registries of special addresses do not call globally reachable, with multicast and
/// the IPv6 ranges that wrap an IPv4 address.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let networks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 \
        192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 \
        203.0.113.0/24 224.0.0.0/3 ::/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1";
    networks.split_whitespace().flat_map(str::parse).collect()
});

#[derive(Default)]
pub(super) struct Hosts {
    /// `*`: any name, and any public address.
    any: bool,
    names: Vec<String>,
    /// `.example.com` for `*.example.com`.
    suffixes: Vec<String>,
    networks: Vec<IpNet>,
}

impl Hosts {
    /// The error is the entry that is not understood.
    pub(super) fn parse(list: &str) -> Result<Self, &str> {
        let mut hosts = Self::default();
        for entry in list.split([',', ' ']).filter(|entry| !entry.is_empty()) {
            let name = entry.strip_prefix("*.").unwrap_or(entry);
            let network = entry.parse().or(entry.parse::<IpAddr>().map(IpNet::from));
            match (network, Host::parse(name)) {
                _ if entry == "*" => hosts.any = true,
                (Ok(network), _) => hosts.networks.push(network),
                (_, Ok(Host::Domain(name))) if !name.contains('*') => match entry.contains('*') {
                    true => hosts.suffixes.push(format!(".{name}")),
                    false => hosts.names.push(name),
                },
                _ => return Err(entry),
            }
        }
        Ok(hosts)
    }

    /// A name must still resolve to an address that [`Self::allows_address`].
    pub(super) fn allows(&self, url: &Url) -> bool {
        let is_listed = |address| self.lists(address) || self.any && is_public(address);
        let is_allowed = |host| match host {
            Host::Domain(name) => {
                let is_under = |suffix: &String| str::ends_with(name, suffix.as_str());
                let is_named = self.names.iter().any(|listed| listed == name);
                self.any || is_named || self.suffixes.iter().any(is_under)
            }
            Host::Ipv4(address) => is_listed(IpAddr::from(address)),
            Host::Ipv6(address) => is_listed(IpAddr::from(address)),
        };
        matches!(url.scheme(), "http" | "https") && url.host().is_some_and(is_allowed)
    }

    pub(super) fn allows_address(&self, address: IpAddr) -> bool {
        self.lists(address) || is_public(address)
    }

    fn lists(&self, address: IpAddr) -> bool {
        holds(&self.networks, address)
    }
}

fn is_public(address: IpAddr) -> bool {
    !holds(&NOT_PUBLIC, address)
}

fn holds(networks: &[IpNet], address: IpAddr) -> bool {
    let address = address.to_canonical();
    networks.iter().any(|network| network.contains(&address))
}

/// These only compare text. None opens a socket.
#[cfg(test)]
mod tests {
    use super::*;

    fn allows(list: &str, url: &str) -> bool {
        Hosts::parse(list).unwrap().allows(&url.parse().unwrap())
    }

    #[test]
    fn a_name_matches_whole_and_a_wildcard_only_what_is_under_it() {
        let list = "Pictures.Example, *.cdn.example";
        assert!(allows(list, "https://PICTURES.example:8443/a.png"));
        assert!(allows(list, "http://a.b.cdn.example/"));
        for refused in [
            "http://cdn.example/",
            "http://mycdn.example/",
            "http://pictures.example.other.example/",
            "http://pictures.example@other.example/",
            "http://other.example\\@pictures.example/",
            "ftp://pictures.example/",
            "http://127.0.0.1/",
        ] {
            assert!(!allows(list, refused), "{refused}");
        }
    }

    #[test]
    fn an_address_that_is_not_public_must_be_listed_however_it_is_spelt() {
        for host in ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
            let url = format!("http://{host}/");
            assert!(!allows("*", &url), "{url}");
            assert!(allows("127.0.0.0/8", &url), "{url}");
        }
        assert!(!allows("*", "http://[::1]/") && allows("::1", "http://[::1]/"));
        assert_eq!(NOT_PUBLIC.len(), 21);
        for private in [
            "10.1.2.3",
            "172.31.0.1",
            "169.254.0.1",
            "fe80::1",
            "fd00::1",
            "64:ff9b::1",
        ] {
            assert!(!is_public(private.parse().unwrap()), "{private}");
        }
        for public in ["172.32.0.1", "223.255.255.1", "2600::1"] {
            assert!(is_public(public.parse().unwrap()), "{public}");
        }
    }

    #[test]
    fn an_entry_that_is_no_host_is_named() {
        for entry in [
            "https://a.example",
            "a.example:80",
            "a*.example",
            "10.0.0.0/33",
        ] {
            assert_eq!(Hosts::parse(entry).err(), Some(entry));
        }
    }
}
