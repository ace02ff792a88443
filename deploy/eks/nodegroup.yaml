# envsubst < nodegroup.yaml | eksctl create nodegroup --config-file - --install-neuron-plugin=false
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig

metadata:
  name: kvferry
  region: ${AWS_REGION}

nodeGroups:
  - name: trainium
    instanceType: ${INSTANCE_TYPE}
    amiFamily: AmazonLinux2023
    # eksctl picks the AMI with Neuron's driver by itself only for the instance types that it knows.
    ami: ${AMI}
    minSize: 0
    desiredCapacity: 1
    maxSize: 4
    # EFA works within one zone. eksctl adds the placement group and the security group for it.
    availabilityZones: ["${ZONE}"]
    efaEnabled: true
    privateNetworking: true
    capacityReservation:
      capacityReservationTarget:
        capacityReservationID: ${RESERVATION}
    # For a Capacity Block, add:
    # instanceMarketOptions: {marketType: capacity-block}
    # RDMA locks the whole KV pool. A pod inherits that limit from containerd, and cannot raise it.
    preBootstrapCommands:
      - |
        mkdir -p /etc/systemd/system/containerd.service.d
        printf '[Service]\nLimitMEMLOCK=infinity\n' > /etc/systemd/system/containerd.service.d/memlock.conf
        systemctl daemon-reload
    volumeSize: 512
    volumeType: gp3
    labels: {node-type: trainium}
