apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servicenetworks.sidelane.io
spec:
  group: sidelane.io
  scope: Cluster
  names:
    kind: ServiceNetwork
    listKind: ServiceNetworkList
    plural: servicenetworks
    singular: servicenetwork
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Attachments, type: string, jsonPath: .spec.attachments}
        - {name: VIP pools, type: string, jsonPath: .spec.vipPools}
        - {name: Announce, type: string, jsonPath: .spec.announce}
        - {name: VLAN, type: integer, jsonPath: .spec.vlan, priority: 1}
        - {name: Namespaces, type: string, jsonPath: .spec.namespaces, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A secondary network on which Services may have VIPs.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [attachments]
              properties:
                attachments:
                  description: The NetworkAttachmentDefinitions that are this one network, as namespace/name.
                  type: array
                  minItems: 1
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?/[a-z0-9]([-.a-z0-9]*[a-z0-9])?$'
                vipPools:
                  description: The prefixes that VIPs and external IPs come from.
                  type: array
                  items: {type: string, format: cidr}
                podSubnets:
                  description: If given, endpoints' addresses outside these prefixes are not believed.
                  type: array
                  items: {type: string, format: cidr}
                namespaces:
                  description: The namespaces that may use the network. By default, the attachments' namespaces.
                  type: array
                  items:
                    type: string
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                natPools:
                  description: Source addresses for full-nat. By default, each balancer's own address.
                  type: array
                  items: {type: string, format: cidr}
                routes:
                  description: Routes for the balancer, and for the replies of backends that answer directly.
                  type: array
                  maxItems: 1024
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [to]
                  items:
                    type: object
                    required: [to]
                    properties:
                      to: {type: string, format: cidr, maxLength: 49}
                      via:
                        description: The gateway. Without one, the prefix is on the link.
                        type: string
                        maxLength: 45
                        anyOf: [{format: ipv4}, {format: ipv6}]
                    x-kubernetes-validations:
                      - rule: "!has(self.via) || self.via.contains(':') == self.to.contains(':')"
                        message: give a gateway of the prefix's address family
                announce:
                  description: How traffic for the VIPs is attracted. arp includes NDP.
                  type: string
                  enum: [arp, bgp, none]
                  default: arp
                bgp:
                  description: The routers to which every balancer announces the VIPs, with `announce` set to bgp.
                  type: object
                  required: [localASN, peers]
                  properties:
                    localASN: {type: integer, format: int64, minimum: 1, maximum: 4294967295}
                    holdTimeSeconds:
                      description: 9 by default.
                      type: integer
                      minimum: 3
                      maximum: 65535
                    bfdIntervalMilliseconds:
                      description: 100 by default.
                      type: integer
                      minimum: 20
                      maximum: 10000
                    peers:
                      type: array
                      items:
                        type: object
                        required: [address, asn]
                        properties:
                          address:
                            type: string
                            anyOf: [{format: ipv4}, {format: ipv6}]
                          asn: {type: integer, format: int64, minimum: 1, maximum: 4294967295}
                          bfd: {type: boolean}
                vlan:
                  description: The tag as the balancer sees it. Leave it out if the VF strips it.
                  type: integer
                  minimum: 1
                  maximum: 4094
                mtu:
                  description: 1500 by default.
                  type: integer
                  minimum: 576
                  maximum: 9216
